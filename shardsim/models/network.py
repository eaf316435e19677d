"""The forward pass."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from shardsim.models.architecture import Transformer
from shardsim.models.experts import through_experts
from shardsim.models.layouts import Layouts
from shardsim.models.weights import vocab_dim

Array = jax.Array
Attend = Callable[[Array, Array, Array], Array]

# Like the kernels of a tuned trainer, these keep only their input for the backward pass.
_recomputed = functools.partial(jax.checkpoint, prevent_cse=False)


@dataclass(frozen=True)
class Network:
    model: Transformer
    layouts: Layouts
    dtype: Any
    capacity: float = 1.0
    length: str = "length"
    residual: str = "residual"
    """The kinds of the token dimension, inside blocks and between them."""

    def embed(self, params: Any, tokens: Array, positions: Array) -> Array:
        rows = vocab_dim(self.model)
        table = self.layouts.pin(params["embed"].astype(self.dtype), f"{rows} stored")
        table = self.layouts.gathered(table, f"{rows} _")
        x = self._between(self.layouts.pin(table[tokens], f"batch {self.length} _"))
        return x + params["positions"].astype(self.dtype)[positions] if "positions" in params else x

    def block(self, x: Array, w: Any, positions: Array, attend: Attend) -> Array:
        normed = self._between(_norm(x, w["attention_norm"]))
        mixed = self._attention(normed, w, positions, attend)
        if self.model.parallel:
            return x + self._between(mixed + self._feed_forward(normed, w))
        x += _norm(self._between(mixed), w.get("attention_post_norm"))
        fed = self._feed_forward(self._between(_norm(x, w["mlp_norm"])), w)
        return x + _norm(self._between(fed), w.get("mlp_post_norm"))

    def logits(self, params: Any, x: Array) -> Array:
        head = params["embed"].T if self.model.tied else params["head"]
        logits = self._between(_norm(x, params["norm"])) @ head.astype(self.dtype)
        return self.layouts.pin(logits, f"batch {self.length} features")

    def _attention(self, x: Array, w: Any, positions: Array, attend: Attend) -> Array:
        q, k, v = (self._wide(x, w[name]).reshape(*x.shape[:2], -1, self.model.head_dim) for name in "qkv")
        q, k = _norm(q, w.get("q_norm")), _norm(k, w.get("k_norm"))
        if not self.model.learned_positions:
            q, k = _rotate(q, positions), _rotate(k, positions)
        mixed = attend(q, k, v).reshape(*x.shape[:2], -1)
        return _linear(self.layouts.pin(mixed, f"batch {self.length} features"), w["out"])

    def _feed_forward(self, x: Array, w: Any) -> Array:
        if not self.model.experts:
            return self._mlp(x, w["mlp"])
        experts = functools.partial(self._mlp, w=w["experts"])
        chosen = self.model.experts_per_token
        routed = through_experts(x, _linear(x, w["router"]), experts, chosen, self.capacity, self.layouts)
        if self.model.shared_hidden:
            routed += jax.nn.sigmoid(_linear(x, w["shared_gate"])) * self._mlp(x, w["mlp"])
        return routed

    def _mlp(self, x: Array, w: Any) -> Array:
        up = self._wide(x, w["up"])
        hidden = _gated(up, self._wide(x, w["gate"])) if self.model.gated else _gelu(up)
        return _linear(hidden, w["down"])

    def _wide(self, x: Array, w: Any) -> Array:
        tokens = "groups experts _" if x.ndim == 4 else f"batch {self.length}"
        return self.layouts.pin(_linear(x, w), f"{tokens} features")

    def _between(self, x: Array) -> Array:
        return self.layouts.pin(x, f"batch {self.residual} _")


def _linear(x: Array, w: Any) -> Array:
    kernel = w["kernel"].astype(x.dtype)
    y = jnp.einsum("besi,eio->beso", x, kernel) if kernel.ndim == 3 else x @ kernel
    return y + w["bias"].astype(x.dtype) if "bias" in w else y


def _norm(x: Array, w: Any) -> Array:
    return x if w is None else _normalise(x, w)


@_recomputed
def _normalise(x: Array, w: Any) -> Array:
    wide = x.astype(jnp.float32)
    if "bias" in w:
        wide -= wide.mean(-1, keepdims=True)
    scaled = wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6) * w["gain"]
    return (scaled + w["bias"] if "bias" in w else scaled).astype(x.dtype)


@_recomputed
def _gated(up: Array, gate: Array) -> Array:
    return up * jax.nn.silu(gate)


@_recomputed
def _gelu(up: Array) -> Array:
    return jax.nn.gelu(up)


def _rotate(x: Array, positions: Array) -> Array:
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
