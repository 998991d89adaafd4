"""The bytes that a program's kernels must read from a device's memory and write to it."""

from nnjax.telemetry.hlo import Computation, Instruction

_PICKS = {"slice", "dynamic-slice", "gather"}  # read only as much as they give
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}  # write only this operand, in place


def moved_bytes(computation: Computation) -> int:
    """A loop of unknown length counts once, and a conditional counts its cheapest branch."""
    total = 0
    for instruction in computation.instructions:
        if instruction.is_kernel:
            total += _of_kernel(instruction)
        elif instruction.is_control:
            each = map(moved_bytes, instruction.callees)
            total += (
                min(each) if instruction.opcode == "conditional" else instruction.trips * sum(each)
            )
    return total


def _of_kernel(kernel: Instruction) -> int:
    if kernel.opcode.startswith("fusion"):
        (fused,) = kernel.callees
        inputs = [each for each in fused.instructions if each.opcode == "parameter"]
        return sum(_read(each, fused.instructions) for each in inputs) + _written(fused.root)
    if kernel.opcode == "custom-call" and kernel.multiplies:  # its last result is a workspace
        return sum(map(_bytes, kernel.operands)) + kernel.results[0].bytes
    return sum(_read(each, [kernel]) for each in set(kernel.operands)) + _written(kernel)


def _read(array: Instruction, instructions: list[Instruction]) -> int:
    """How much of an array these instructions read."""
    total = 0
    for user in (each for each in instructions if array in each.operands):
        is_first = user.operands[0] is array
        if user.opcode == "bitcast":
            total += _read(user, instructions)
        elif is_first and user.opcode in _PICKS:
            total += _bytes(user)
        elif not (is_first and user.opcode in _UPDATES):
            return _bytes(array)
    return min(total, _bytes(array))


def _written(result: Instruction) -> int:
    if result.opcode in ("tuple", "bitcast"):
        return sum(map(_written, result.operands))
    if result.opcode in _UPDATES:
        return _bytes(result.operands[_UPDATES[result.opcode]])
    return _bytes(result)


def _bytes(instruction: Instruction) -> int:
    return sum(shape.bytes for shape in instruction.results)
