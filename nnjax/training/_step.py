"""One training step: gradients, accumulation, clipping and the update."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Sharding

from nnjax._checks import check_int, check_number
from nnjax._tree import Tree, map_named, named_leaves
from nnjax.errors import InputError
from nnjax.runtime.backend import targeting
from nnjax.runtime.gathering import call_gathered
from nnjax.training._state import TrainState
from nnjax.training.frozen import Frozen

Metrics = dict[str, Any]
LossFn = Callable[..., Any]
Step = Callable[[Tree, TrainState, Tree], tuple[Tree, TrainState, Metrics]]


def make_step(
    loss_fn: LossFn,
    optimizer: optax.GradientTransformation,
    *,
    accumulate: int = 1,
    clip_norm: float | None = None,
    frozen: Sequence[str] = (),
    donate: bool = False,
    sharding: Sharding | tuple[Tree, TrainState] | None = None,
) -> Step:
    """One training step, for a loop of your own. `init_state` makes its first state.

    Args:
        loss_fn: `(params, batch, key)` to a loss or `(loss, metrics)`. If the state has a
            `model_state`: `(params, model_state, batch, key)` to `(loss, (metrics, model_state))`.
        optimizer: any Optax optimizer. Weight decay belongs to it; see `decay_mask`.
        accumulate: cut the batch's rows into this many micro-batches, to save memory. Each
            counts by its `metrics["weight"]`, if there is one, and otherwise equally.
        clip_norm: scale the gradients down to at most this global norm.
        frozen: patterns such as `"tokens/*"` for the leaves that must not change. They get
            no gradient, and no optimizer state if `init_state` was given them too.
        donate: let the step reuse the memory of `params` and `state`, which invalidates them.
        sharding: where the results go. Left to XLA, a result may land elsewhere than the
            argument that it replaces, and the next step would compile again. For sharded
            training it is `backend.sharded((params, state))`. Kernels are chosen for its devices.

    Returns:
        A jitted `step(params, state, batch) -> (params, state, metrics)`. The metrics are the loss
        function's, with `loss` and `grad_norm` (before clipping) added, and `loss_scale` if the
        state has one. From the step in `state.diverged_at`, the parameters stay.

    >>> from nnjax.training import init_state
    >>> optimizer, params = optax.sgd(0.25), {"w": jnp.array(1.0)}
    >>> step = make_step(lambda params, batch, key: (params["w"] - batch) ** 2, optimizer)
    >>> params, state, metrics = step(params, init_state(params, optimizer, jax.random.key(0)), 3.0)
    >>> float(params["w"]), float(metrics["loss"])
    (2.0, 4.0)
    """
    check_int("accumulate", accumulate)
    if clip_norm is not None:
        check_number("clip_norm", clip_norm, above=0)
    update = optax.with_extra_args_support(optimizer).update
    layout = sharding[0] if isinstance(sharding, tuple) else None

    whole: Any = sharding[1].step if isinstance(sharding, tuple) else sharding

    def step(params: Tree, state: TrainState, batch: Tree) -> tuple[Tree, TrainState, Metrics]:
        fixed = Frozen(params, frozen)
        scale = state.loss_scale

        def objective(trained: Tree, model_state: Tree, batch: Tree, key: jax.Array) -> Any:
            loss, rest = call_gathered(
                lambda params: call_loss(loss_fn, params, model_state, batch, key),
                fixed.restore(trained),
                layout,
            )
            return loss if scale is None else loss * scale.value, rest

        def gradients(trained: Tree) -> tuple[Tree, tuple[Metrics, Tree]]:
            grad_fn = partial(jax.grad(objective, has_aux=True), trained)
            key = jax.random.fold_in(state.key, state.step)
            with targeting(whole):
                if accumulate == 1:
                    return grad_fn(state.model_state, batch, key)
                return _accumulate(grad_fn, state.model_state, batch, key, accumulate)

        trained = fixed.hide(params)
        grads, (metrics, model_state) = gradients(trained)
        if scale is not None:
            grads = _times(grads, 1 / scale.value)
        squares = (jnp.sum(jnp.square(g.astype(jnp.float32))) for g in jax.tree.leaves(grads))
        norm = jnp.sqrt(sum(squares))
        if clip_norm is not None:
            grads = _times(grads, clip_norm / jnp.maximum(norm, clip_norm))

        # Line searches and plateau schedules use the extra arguments; other optimizers drop them.
        updates, moments = update(
            grads,
            state.optimizer,
            trained,
            value=metrics["loss"],
            grad=grads,
            value_fn=lambda trained: gradients(trained)[1][0]["loss"],
        )
        updated = optax.apply_updates(trained, updates)
        finite = jnp.isfinite(norm)
        metrics |= {"grad_norm": norm}
        if scale is not None:
            updated, moments = jax.tree.map(
                partial(jnp.where, finite), (updated, moments), (trained, state.optimizer)
            )
            metrics |= {"loss_scale": scale.value}
            scale, finite = scale.after(finite), finite | scale.can_fall

        finite &= jnp.isfinite(metrics["loss"])
        diverged_at = jnp.where(finite | (state.diverged_at > 0), state.diverged_at, state.step + 1)
        # A run that has diverged keeps the weights on which it did, so that `fit` can say where.
        updated = _unless(diverged_at > 0, trained, updated)
        model_state = _unless(diverged_at > 0, state.model_state, model_state)
        state = TrainState(moments, state.step + 1, state.key, diverged_at, model_state, scale)
        return fixed.restore(updated), state, metrics

    results = (*sharding, whole) if isinstance(sharding, tuple) else sharding
    return jax.jit(step, donate_argnums=(0, 1) if donate else (), out_shardings=results)


def _unless(stopped: jax.Array, old: Tree, new: Tree) -> Tree:
    """`new`, or `old` if `stopped`. A model's state may change its form in the first step."""
    before = named_leaves(old)

    def form(leaf: Any) -> tuple[Any, Any]:
        return getattr(leaf, "shape", None), getattr(leaf, "dtype", None)

    def choose(name: str, leaf: Any) -> Any:
        if name in before and form(before[name]) == form(leaf):
            return jnp.where(stopped, before[name], leaf)
        return leaf

    return map_named(choose, new)


def _times(tree: Tree, factor: jax.Array) -> Tree:
    return jax.tree.map(lambda leaf: leaf * factor.astype(leaf.dtype), tree)


def call_loss(
    loss_fn: LossFn, params: Tree, model_state: Tree, batch: Tree, key: jax.Array | None
) -> tuple[jax.Array, tuple[Metrics, Tree]]:
    """Bring each permitted form of loss function to `(loss, (metrics, model_state))`."""
    _check_arguments(loss_fn, model_state is not None)
    if model_state is None:
        expected = "a scalar loss or (loss, metrics), with metrics a dict"
        result = loss_fn(params, batch, key)
        loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    else:
        expected = "(loss, (metrics, model_state)), with a scalar loss and metrics a dict"
        result = loss_fn(params, model_state, batch, key)
        try:
            loss, (metrics, model_state) = result
        except (TypeError, ValueError):
            loss = metrics = None
    if getattr(loss, "shape", None) != () or not isinstance(metrics, dict):
        shapes = jax.tree.map(lambda leaf: list(jnp.shape(leaf)), result)
        raise InputError(f"loss_fn must return {expected}; it returned the shapes {shapes}.")
    return loss, (metrics | {"loss": loss}, model_state)


def _check_arguments(loss_fn: LossFn, has_state: bool) -> None:
    """Python's own error would blame whichever argument comes last."""
    try:
        signature = inspect.signature(loss_fn, follow_wrapped=False)
    except ValueError:  # a built-in function may have none
        return
    try:
        signature.bind(*[None] * (4 if has_state else 3))
    except TypeError:
        wanted = "(params, model_state, batch, key)" if has_state else "(params, batch, key)"
        remedy = "Add the state to it" if has_state else "If it carries a state, pass model_state="
        raise InputError(
            f"loss_fn is called with {wanted}, and it takes {signature}. {remedy}."
        ) from None


def _accumulate(
    grad_fn: Callable[..., Any], model_state: Tree, batch: Tree, key: jax.Array, count: int
) -> tuple[Tree, tuple[Metrics, Tree]]:
    """The weighted mean of gradients and metrics over `count` micro-batches."""

    def cut(name: str, leaf: jax.Array) -> jax.Array:
        if leaf.ndim == 0:
            return jnp.broadcast_to(leaf, (count,))
        if len(leaf) % count:
            raise InputError(
                f"The batch leaf {name!r} has {len(leaf)} rows, which accumulate={count} "
                f"cannot cut evenly. Use a multiple of {count}."
            )
        # Rows are dealt out in turn, so a batch that is split over devices stays where it is.
        return leaf.reshape(-1, count, *leaf.shape[1:]).swapaxes(0, 1)

    def weigh(model_state: Tree, inputs: Any) -> tuple[Any, Tree]:
        grads, (metrics, model_state) = grad_fn(model_state, *inputs)
        weight = jnp.asarray(metrics.get("weight", 1), jnp.float32)
        # A select, since the mean over no tokens may be NaN, and NaN * 0 is NaN.
        weighted = jax.tree.map(lambda x: jnp.where(weight > 0, weight * x, 0), (grads, metrics))
        return (weight, weighted), model_state

    def add(carry: Any, inputs: Any) -> tuple[Any, None]:
        terms, model_state = weigh(carry[1], inputs)
        return (jax.tree.map(jnp.add, carry[0], terms), model_state), None

    inputs = map_named(cut, batch), jax.random.split(key, count)
    first = jax.tree.map(lambda leaf: leaf[0], inputs)
    like, _ = jax.eval_shape(grad_fn, model_state, *first)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(weigh, model_state, first)[0])
    ((weight, sums), model_state), _ = jax.lax.scan(add, (zeros, model_state), inputs)

    grads, metrics = jax.tree.map(lambda x: x / jnp.where(weight > 0, weight, 1), sums)
    grads = jax.tree.map(lambda g, leaf: g.astype(leaf.dtype), grads, like)
    return grads, (metrics | ({"weight": weight} if "weight" in metrics else {}), model_state)
