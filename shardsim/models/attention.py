"""Causal grouped-query attention: written out, and as one op that stands for a flash kernel.

Queries are [batch, length, heads, head_dim], keys and values [batch, keys, kv_heads, head_dim], and
`positions` gives each query's place among the keys.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import mlir

from shardsim.rules.op import Op
from shardsim.rules.registry import register_rule
from shardsim.rules.rule import Rule, make_rule

Array = jax.Array
SAVED = "attention"
"""The name under which a remat policy can keep the kernel's results."""


class KernelCost(NamedTuple):
    flops: int


def attention(q: Array, k: Array, v: Array, positions: Array, window: int = 0) -> Array:
    return _forward(q, k, v, positions, window=window)[0]


def _forward(q: Array, k: Array, v: Array, positions: Array, *, window: int, **_: Any) -> tuple[Array, Array]:
    """The result, and each row's log-sum-exp, from which a kernel rebuilds the scores."""
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
    scores = jnp.einsum("bskgd,btkd->bskgt", grouped, k).astype(jnp.float32) * q.shape[3] ** -0.5
    distance = (positions[:, None] - jnp.arange(k.shape[1]))[:, None, None]
    scores = jnp.where((distance >= 0) & (distance < (window or k.shape[1])), scores, -jnp.inf)
    total = jax.nn.logsumexp(scores, -1, keepdims=True)
    mixed = jnp.einsum("bskgt,btkd->bskgd", jnp.exp(scores - total).astype(v.dtype), v)
    return mixed.reshape(q.shape), total.reshape(q.shape[:3])


def _backward(q: Array, k: Array, v: Array, positions: Array, *rest: Array, window: int, **_: Any) -> Any:
    return jax.vjp(lambda *qkv: attention(*qkv, positions=positions, window=window), q, k, v)[1](rest[-1])  # type: ignore[misc]


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def fused_attention(q: Array, k: Array, v: Array, positions: Array, window: int = 0) -> Array:
    """The same values. To `predict` it is one op, whose scores never reach memory."""
    return _fused_forward(q, k, v, positions, window)[0]


def _fused_forward(q: Array, k: Array, v: Array, positions: Array, window: int) -> Any:
    results = _FORWARD.bind(q, k, v, positions, window=window, cost_estimate=_cost(q, window, products=2))
    mixed, total = (checkpoint_name(result, SAVED) for result in results)
    return mixed, (q, k, v, positions, mixed, total)


def _fused_backward(window: int, saved: Any, cotangent: Array) -> Any:
    return *_BACKWARD.bind(
        *saved, cotangent, window=window, cost_estimate=_cost(saved[0], window, products=4)
    ), None


fused_attention.defvjp(_fused_forward, _fused_backward)


def _cost(q: Array, window: int, products: int) -> KernelCost:
    """A kernel skips the masked scores. Rebuilding scores in the backward pass is not counted as work."""
    batch, length, heads, head_dim = q.shape
    reach = min(window or length, length)
    pairs = length * reach - reach * (reach - 1) // 2
    return KernelCost(2 * products * batch * heads * head_dim * pairs)


_QUERY: list[Any] = ["batch", "length", ["kv", "group"], "dim"]
_KEY = ["batch", "keys", "kv", "dim"]
_INPUTS = [_QUERY, _KEY, _KEY, ["length"]]


def _primitive(name: str, work: Callable[..., Any], operands: list[Any], results: list[Any]) -> Primitive:
    def rule(op: Op) -> Rule:
        (_, _, heads, _), (_, _, kv_heads, _) = op.shapes[:2]
        sizes: dict[Hashable, int] = {"kv": kv_heads, "group": heads // kv_heads}
        summed = ["length", "group"] if _KEY in results else []
        return make_rule(operands, results, op.shapes, sizes=sizes, whole=["keys", "dim"], reduced=summed)

    def types(q: Any, k: Any, *_: Any, **__: Any) -> list[Any]:
        return [q, k, k] if _KEY in results else [q, jax.core.ShapedArray(q.shape[:3], jnp.float32)]

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(work)
    primitive.def_abstract_eval(types)
    mlir.register_lowering(primitive, mlir.lower_fun(work))
    register_rule(primitive, rule)
    return primitive


_FORWARD = _primitive("fused_attention", _forward, _INPUTS, [_QUERY, _QUERY[:3]])
_BACKWARD = _primitive("fused_attention_grad", _backward, [*_INPUTS, _QUERY, _QUERY[:3], _QUERY], _INPUTS[:3])
