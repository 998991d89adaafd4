"""Holding a language model of the user's own to what the rest of nnjax relies on."""

import re
import tempfile
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnjax import formats, runtime
from nnjax._checks import check_choice, check_int
from nnjax._tree import Params, map_named, named_leaves
from nnjax.decoding.engine import Resident
from nnjax.decoding.generator import Generator
from nnjax.decoding.job import Job, Request
from nnjax.decoding.runner import runner_for
from nnjax.errors import ModelCheckError
from nnjax.layers.parts import UndeclaredError, accepts, declared, with_run_settings
from nnjax.models.config import parts_of
from nnjax.models.language import check_language_model
from nnjax.models.lora import merged
from nnjax.telemetry import Counts

_TOLERANCE = 1e-3  # of the logits' spread
_READ_ON_THE_HOST = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def check_model(
    model: Any, params: Params | None = None, *, length: int = 24, skip: Collection[str] = ()
) -> dict[str, str]:
    """Test a `LanguageModel` in float32. Use a small one: this compiles about ten programs.

    | Check | Holds if |
    | --- | --- |
    | `transfers` | No value goes to the host in a forward pass. |
    | `causality` | Logits depend on no later token, and on no other row. |
    | `padding` | Masked tokens, on either side, change nothing. |
    | `packing` | A packed document gets the logits that it gets alone. |
    | `cache` | Chunked prefill and decode steps equal the full pass. |
    | `requests` | Nothing is carried from one call or request to the next. |
    | `gradients` | Each leaf's is finite, and agrees with finite differences. |
    | `saving` | The model that is loaded computes what the saved one did. |

    Args:
        model: any `LanguageModel`.
        params: by default fresh ones with noise added, so that no branch starts at zero.
        length: of the test's texts. Make it longer than any window in the model.
        skip: checks to leave out, such as `gradients` for a straight-through estimator.

    Returns:
        For each check, `passed`, or why it does not apply. A model that declares no `mask`, say,
        is refused padding, and so cannot get it wrong.

    Raises:
        ModelCheckError: an `AssertionError` that lists every check that failed, in `faults` too.

    >>> from nnjax.models import Decoder
    >>> check_model(Decoder.llama(vocab=16, width=8, depth=1, heads=2, context=8))["cache"]
    'passed'
    """
    check_language_model(model)
    check_int("length", length, low=6)
    check_int("The model's context", model.context, low=6)
    for name in skip:
        check_choice("Each of skip", name, _CHECKS)

    report: dict[str, str] = dict.fromkeys(skip, "skipped")
    faults: dict[str, str] = {}
    cause: Exception | None = None
    with jax.default_matmul_precision("highest"):
        subject = _Subject(with_run_settings(model, precision="f32"), params, length)
        for name in (name for name in _CHECKS if name not in skip):
            try:
                report[name] = _CHECKS[name](subject) or "passed"
            except _Fault as fault:
                faults[name] = str(fault)
            except _READ_ON_THE_HOST as error:
                faults["transfers"] = "It reads a traced value on the host, so cannot be compiled."
                cause = error
                break
            except Exception as error:
                if isinstance(error, UndeclaredError) and name in ("padding", "packing"):
                    report[name] = f"refused: {error}"
                else:
                    faults[name] = f"{type(error).__name__}: {error}"
                    cause = cause or error
    if faults:
        raise ModelCheckError(type(model).__name__, faults) from cause
    return report


class _Fault(Exception):
    """A check's finding."""


class _Subject:
    """A model with its parameters, two rows of tokens, and their logits."""

    def __init__(self, model: Any, params: Params | None, length: int) -> None:
        self.model = model
        self.length = min(length, model.context)
        self.random = np.random.default_rng(0)
        if params is None:
            params = jax.tree.map(self._with_noise, model.init(jax.random.key(0)))
        self.params = jax.device_put(params)
        self.tokens = self.random.integers(model.vocab, size=(2, self.length), dtype=np.int32)
        self.others = (self.tokens + 1) % model.vocab
        self._apply = self.compiled(model)

    @staticmethod
    def compiled(model: Any) -> Any:
        """A new function, so that the model is traced again."""
        return jax.jit(lambda params, tokens, **options: model.apply(params, tokens, **options))

    def logits(self, tokens: Any, params: Params | None = None, **options: Any) -> np.ndarray:
        for word in options:
            if not accepts(self.model.apply, word):
                raise UndeclaredError(f"{type(self.model).__name__} declares no `{word}`.")
        found = self._apply(self.params if params is None else params, tokens, **options)
        return np.asarray(found, np.float64)

    @cached_property
    def expected(self) -> np.ndarray:
        logits = self.logits(self.tokens)
        shape = (*self.tokens.shape, self.model.vocab)
        if logits.shape != shape or not np.isfinite(logits).all():
            raise _Fault(f"apply must give finite logits {list(shape)}; got {list(logits.shape)}.")
        return logits

    def require_same(self, found: Any, expected: Any, fault: str) -> None:
        gap = np.abs(np.asarray(found) - expected).max()
        spread = self.expected.std()
        if not gap <= _TOLERANCE * spread:
            raise _Fault(f"{fault} The logits differ by {gap:.2g}; their spread is {spread:.2g}.")

    def _with_noise(self, leaf: Any) -> Any:
        if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
            return leaf
        shape = jnp.shape(leaf)
        size = min(0.2, shape[-2] ** -0.5) if len(shape) > 1 else 0.2
        return (np.asarray(leaf) + size * self.random.standard_normal(shape)).astype(np.float32)


def _transfers(subject: _Subject) -> None:
    for options in ({}, declared(subject.model.apply, {"key": jax.random.key(0)})):
        lowered = subject.compiled(subject.model).lower(subject.params, subject.tokens, **options)
        if re.search(r"custom_call @\w*callback", lowered.as_text()):
            raise _Fault("It calls back to the host, as pure_callback and debug.print do.")


def _causality(subject: _Subject) -> None:
    for cut in (1, subject.length // 2, subject.length - 1):
        changed = np.where(np.arange(subject.length) < cut, subject.tokens, subject.others)
        changed[1] = subject.tokens[1]
        logits = subject.logits(changed)
        subject.require_same(logits[1], subject.expected[1], "A row sees another row.")
        subject.require_same(logits[0, :cut], subject.expected[0, :cut], "It sees later tokens.")


def _padding(subject: _Subject) -> None:
    """The first row is padded on its left, and the second on its right."""
    real = subject.length - 3
    mask = np.stack([np.arange(subject.length) >= 3, np.arange(subject.length) < real])
    padded = subject.others.copy()
    padded[mask] = subject.tokens[:, :real].ravel()
    logits = subject.logits(padded, mask=mask)[mask].reshape(2, real, -1)
    fault = "Padding changes the real tokens: honour `mask`, and count by `positions`."
    subject.require_same(logits, subject.expected[:, :real], fault)


def _packing(subject: _Subject) -> None:
    first, length = subject.length // 3, subject.length
    packed = np.concatenate([subject.others[:, :first], subject.tokens[:, :-first]], axis=1)
    ids = np.broadcast_to(np.arange(length) >= first, packed.shape).astype(np.int32)
    logits = subject.logits(packed, segment_ids=ids)[:, first:]
    fault = "A document depends on the one before it: honour `segment_ids` and `positions`."
    subject.require_same(logits, subject.expected[:, :-first], fault)


def _cache(subject: _Subject) -> str | None:
    """The rows advance unevenly, so each chunk has padding, and some are only that."""
    model, params = merged(subject.model, subject.params)
    runner = runner_for(model)
    step = jax.jit(runner.step)
    cache = runner.init_cache(params, 2, subject.length)
    done = np.zeros(2, int)
    size = subject.length // 3
    for counts in [(size, size - 1), (0, size), (size - 1, 0), *[(1, 1)] * subject.length]:
        counts = np.minimum(counts, subject.length - done)
        width = np.arange(size if max(counts) > 1 else 1)
        places, mask = (done[:, None] + width) % subject.length, width < np.c_[counts]
        if mask.any():
            logits, cache = step(params, np.take_along_axis(subject.tokens, places, 1), mask, cache)
            expected = np.take_along_axis(subject.expected, places[..., None], 1)
            fault = (
                "The cache differs from the full pass. Each part that mixes over time needs one, "
                "which padding must leave as it was."
            )
            subject.require_same(np.asarray(logits)[mask], expected[mask], fault)
        done += counts
    return None if runner.keeps_a_cache else "no cache: each token computes the window again"


def _requests(subject: _Subject) -> None:
    """Each prompt follows one that leaves it a cache: to go on from, to rewind, and to drop."""
    again = subject.compiled(subject.model)(subject.params, subject.tokens)
    subject.require_same(again, subject.expected, "It keeps state in Python between calls.")

    model, params = merged(subject.model, subject.params)
    backend = runtime.select_backend("auto", 1)
    generator = Generator(Resident(runner_for(model), params, model.vocab, backend, Counts()))

    def request(prompt: list[int]) -> list[int]:
        [[(_, piece)]] = generator.stream([Job(Request(prompt, 1, alternatives=0))])
        [[(token, score)]] = piece.scores
        text = [*prompt, token]
        logits = subject.logits(
            np.resize(np.array(text, np.int32), (1, subject.length)).repeat(2, 0)
        )
        expected = jax.nn.log_softmax(logits[0, len(prompt) - 1])[text[-1]]
        fault = "A request depends on the one before it. Is `rewinds` claimed wrongly?"
        subject.require_same(score, float(expected), fault)
        return text

    half = subject.length // 2
    text = request(request(subject.tokens[0, : subject.length - 2].tolist()))
    request([*text[:half], (text[half] + 1) % model.vocab])
    request(subject.others[0, :2].tolist())


def _gradients(subject: _Subject) -> None:
    weights = subject.random.standard_normal(subject.expected.shape)

    def total(params: Params) -> jax.Array:
        return jnp.sum(subject.model.apply(params, subject.tokens) * weights)

    grads = named_leaves(jax.jit(jax.grad(total, allow_int=True))(subject.params))
    rounding = 2e-6 * np.linalg.norm(subject.expected)

    def moved(name: str, change: np.ndarray) -> float:
        params = map_named(
            lambda n, x: x + change.astype(x.dtype) if n == name else x, subject.params
        )
        return float(np.sum(subject.logits(subject.tokens, params) * weights))

    for name, leaf in named_leaves(subject.params).items():
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            continue
        grad = np.asarray(grads[name], np.float64)
        if not np.isfinite(grad).all():
            raise _Fault(f"The gradient of {name} is not finite.")
        # Partly along the gradient, to stand clear of rounding; partly not, in case that is zero.
        direction = np.sign(grad) + subject.random.standard_normal(grad.shape)
        direction *= float(jnp.sqrt(jnp.mean(leaf**2))) or 1
        slope = np.sum(grad * direction)
        for step in (1e-2, 1e-3, 1e-4):  # a kink, or a change of expert, may spoil a longer one
            found = (moved(name, step * direction) - moved(name, -step * direction)) / (2 * step)
            if abs(found - slope) <= 0.05 * abs(slope) + rounding / max(step, 1e-3):
                break
        else:
            raise _Fault(
                f"The gradient of {name} gives a slope of {slope:.3g}, and finite differences "
                f"give {found:.3g}."
            )


def _saving(subject: _Subject) -> None:
    with tempfile.TemporaryDirectory() as folder:
        formats.save(folder, subject.model, subject.params)
        loaded = formats.load(folder, parts=parts_of(subject.model))
    logits = subject.compiled(loaded.model)(loaded.params, subject.tokens)
    subject.require_same(
        logits, subject.expected, "A setting is lost: keep each in a stored field."
    )


_CHECKS: dict[str, Callable[[_Subject], str | None]] = {
    "transfers": _transfers,
    "causality": _causality,
    "padding": _padding,
    "packing": _packing,
    "cache": _cache,
    "requests": _requests,
    "gradients": _gradients,
    "saving": _saving,
}
