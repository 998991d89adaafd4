"""The NVIDIA GPUs that can be compiled for, with their maker's figures."""

from typing import NamedTuple

from nnjax._checks import check_choice


class Card(NamedTuple):
    kind: str  # as JAX names it
    capability: tuple[int, int]
    multiprocessors: int
    shared_kib: int  # of shared memory, for one block
    memory_gib: int  # that a program can use, rounded down
    bandwidth: float  # of that memory, in bytes a second


CARDS = {
    "t4": Card("Tesla T4", (7, 5), 40, 64, 14, 320e9),
    "a100-40gb": Card("NVIDIA A100-SXM4-40GB", (8, 0), 108, 163, 39, 1555e9),
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 163, 79, 2039e9),
    "l4": Card("NVIDIA L4", (8, 9), 58, 99, 22, 300e9),
    "rtx4090": Card("NVIDIA GeForce RTX 4090", (8, 9), 128, 99, 23, 1008e9),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 227, 79, 3350e9),
    "h200": Card("NVIDIA H200", (9, 0), 132, 227, 139, 4800e9),
    "b200": Card("NVIDIA B200", (10, 0), 148, 227, 178, 8000e9),
    "rtx5090": Card("NVIDIA GeForce RTX 5090", (12, 0), 170, 99, 31, 1792e9),
}


def card_named(name: str) -> Card:
    """`H100` and `RTX 4090` are understood too."""
    plain = str(name).lower().replace(" ", "")
    check_choice("The GPU", plain, CARDS)
    return CARDS[plain]


def card_of(kind: str) -> Card | None:
    """The card of a device's `device_kind`, if it is listed."""
    return next((card for card in CARDS.values() if card.kind == kind), None)
