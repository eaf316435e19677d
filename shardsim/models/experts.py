"""Sends each token to its experts and back. Within a sequence, every expert has as many slots."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from shardsim.models.layouts import Layouts

Array = jax.Array


def through_experts(
    x: Array, scores: Array, experts: Callable[[Array], Array], chosen: int, capacity: float, layouts: Layouts
) -> Array:
    """`experts` maps [batch, experts, slots, width] to the like. Tokens that find no slot are dropped."""
    (batch, length, width), count = x.shape, scores.shape[-1]
    slots = math.ceil(length * chosen * capacity / count)
    x, scores = layouts.pin(x, "batch _ _"), layouts.pin(scores, "batch _ _")
    picks, weights = _best(scores, chosen)
    picks = picks.reshape(batch, length * chosen, count)
    place = ((jnp.cumsum(picks, 1) - 1) * picks).sum(-1)
    slot = jnp.where(place < slots, picks.argmax(-1) * slots + place, count * slots)

    def tokens_in(slot: Array) -> Array:
        return (
            jnp.zeros(count * slots, jnp.int32)
            .at[slot]
            .set(jnp.arange(length * chosen) // chosen, mode="drop")
        )

    sent = _rows(x, jax.vmap(tokens_in)(slot)).reshape(batch, count, slots, width)
    arrived = layouts.pin(layouts.pin(sent, "batch _ _ _"), "groups experts _ _")
    returned = layouts.pin(layouts.pin(experts(arrived), "groups experts _ _"), "batch _ _ _")
    answers = _rows(returned.reshape(batch, count * slots, width), slot).reshape(batch, length, chosen, width)
    weights *= (place < slots).reshape(weights.shape)
    return (answers * weights[..., None].astype(x.dtype)).sum(2)


def _best(scores: Array, chosen: int) -> tuple[Array, Array]:
    """One-hot picks and their weights. `lax.top_k` would gather the batch onto every device."""
    left, picks = scores, []
    for _ in range(chosen):
        picks.append(jax.nn.one_hot(left.argmax(-1), scores.shape[-1], dtype=jnp.int32))
        left = jnp.where(picks[-1], -jnp.inf, left)
    stacked = jnp.stack(picks, 2)
    weights = (jax.nn.softmax(scores.astype(jnp.float32))[:, :, None] * stacked).sum(-1)
    return stacked, weights / weights.sum(-1, keepdims=True) if chosen > 1 else weights


@jax.vmap
def _rows(table: Array, indices: Array) -> Array:
    return table.at[indices].get(mode="clip")
