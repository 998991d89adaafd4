"""Cross entropy that keeps no array but the logits, and writes their gradient over them."""

from typing import Any

import jax
import jax.numpy as jnp

from nnjax.native.training import Shape, library
from nnjax.ops.cpu import fitness, portable


def obstacle(logits: jax.Array, labels: jax.Array) -> str | None:
    """Why XLA should take this call."""
    return fitness.obstacle(fitness.PASS * logits.size, logits)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """As `ops.cross_entropy`."""
    return _loss(logits.reshape(-1, logits.shape[-1]), labels.ravel()).reshape(labels.shape)


@jax.custom_vjp
def _loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return _measure(logits, labels)[0]


def _forward(logits: jax.Array, labels: jax.Array) -> Any:
    loss, softmax = _measure(logits, labels)
    return loss, (logits, labels, softmax)


def _backward(saved: Any, dloss: jax.Array) -> Any:
    return *_pull_back(*saved, dloss), None


_loss.defvjp(_forward, _backward)


def _forward_shapes(logits: Any, labels: Any) -> list[Shape]:
    """The loss, and for each row its peak and the sum of its powers."""
    return [labels.shape, (len(labels), 2)]


def _forward_natively(*arrays: jax.Array) -> Any:
    return library().run("cross_entropy_forward", arrays, _forward_shapes(*arrays))


def _backward_natively(*arrays: jax.Array) -> Any:
    return library().run("cross_entropy_backward", arrays, [arrays[0].shape], in_place=True)


def _forward_in_xla(logits: jax.Array, labels: jax.Array) -> Any:
    peak = jax.lax.stop_gradient(logits.max(axis=1, keepdims=True))
    total = jnp.exp(logits - peak).sum(axis=1, keepdims=True)
    picked = jnp.take_along_axis(logits - peak, labels[:, None], axis=1, mode="fill")
    return (jnp.log(total) - picked)[:, 0], jnp.concatenate([peak, total], axis=1)


def _backward_in_xla(logits: jax.Array, labels: jax.Array, softmax: jax.Array, dloss: Any) -> Any:
    classes = logits.shape[1]
    probabilities = jnp.exp(logits - softmax[:, :1]) / softmax[:, 1:]
    slope = jnp.where(labels < classes, dloss, 0)[:, None]
    return (slope * (probabilities - jax.nn.one_hot(labels, classes, dtype=logits.dtype)),)


_measure = portable.Portable(_forward_shapes, _forward_natively, _forward_in_xla)
_pull_back = portable.Portable(lambda x, *_: [x.shape], _backward_natively, _backward_in_xla)
