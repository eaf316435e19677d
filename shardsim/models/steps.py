"""A training step and a decoding step, each with the abstract arguments and specs that `predict` takes."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from shardsim.errors import ShardsimError, unknown
from shardsim.layout.dtypes import as_dtype
from shardsim.layout.mesh import Mesh, MeshLike
from shardsim.models.architecture import LARGEST, Transformer, require_count
from shardsim.models.attention import SAVED, attention, fused_attention
from shardsim.models.hugging_face import ModelLike, load
from shardsim.models.layouts import Layouts
from shardsim.models.network import Network
from shardsim.models.weights import weights_of
from shardsim.planning.plan import Plan
from shardsim.planning.predict import predict
from shardsim.program.graph import Program
from shardsim.program.tracing import trace

Array = jax.Array
_POLICIES = jax.checkpoint_policies
_DOTS, _ATTENTION = _POLICIES.dots_with_no_batch_dims_saveable, _POLICIES.save_only_these_names(SAVED)
REMAT: dict[str, Any] = {
    "none": None,
    "dots+attention": _POLICIES.save_from_both_policies(_DOTS, _ATTENTION),
    "dots": _DOTS,
    "attention": _ATTENTION,
    "full": _POLICIES.nothing_saveable,
}
"""What each block keeps for the backward pass, from everything to its input alone."""
_MOST_UNROLLED = 256


@dataclass(frozen=True)
class Workload:
    """A plain JAX function, and what `jit` would be told about it."""

    model: Transformer
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    axes: tuple[str, ...]
    in_specs: Any
    out_specs: Any
    donate_argnums: tuple[int, ...]
    tokens: int
    """That one call handles."""

    @functools.cached_property
    def program(self) -> Program:
        return trace(self.fn, *self.args, mesh=dict.fromkeys(self.axes, 1))

    @property
    def options(self) -> dict[str, Any]:
        """Keywords for `predict` and `sweep`."""
        return {"in_specs": self.in_specs, "out_specs": self.out_specs, "donate_argnums": self.donate_argnums}

    def predict(self, mesh: MeshLike) -> Plan:
        """Axes that `mesh` leaves out have size 1."""
        sizes = Mesh.of(mesh).shape if mesh else {}
        for axis in sizes.keys() - self.axes:
            raise ShardsimError(
                f"{unknown('axis', axis, self.axes)} Or build the step with it among its axes."
            )
        whole = {**sizes, **{axis: 1 for axis in self.axes if axis not in sizes}}
        return predict(self.program, mesh=whole, **self.options)


def train_step(
    model: ModelLike,
    *,
    batch: int,
    sequence: int,
    axes: Sequence[str] | None = None,
    remat: str = "full",
    accumulation: int = 1,
    dtype: Any = "bfloat16",
    param_dtype: Any = "float32",
    fused: bool = True,
    sequence_parallel: bool = False,
    scan: bool = True,
    capacity: float = 1.0,
) -> Workload:
    """One AdamW step on `batch` sequences, taken in `accumulation` parts.

    Work is done in `dtype`; parameters, gradients and moments are kept in `param_dtype`.
    """
    model = load(model)
    _require_sizes(model, batch, sequence)
    require_count(accumulation, "accumulation")
    if batch % accumulation:
        raise ShardsimError(
            f"A batch of {batch} cannot be taken in {accumulation} equal parts; give a divisor."
        )
    if remat not in REMAT:
        raise ShardsimError(unknown("remat policy", remat, REMAT))
    if not 0 < capacity < LARGEST:
        raise ShardsimError(f"capacity is {capacity!r}; give 1 for evenly loaded experts, or more for slack.")
    slots = math.ceil(sequence * model.experts_per_token * max(capacity, 1)) + model.experts
    require_count(slots, "The number of the experts' slots for one sequence", least=0)
    if not scan:
        require_count(model.layers, "The number of unrolled layers", most=_MOST_UNROLLED)
    layouts = Layouts(
        axes or ("data", "fsdp", *["expert"] * bool(model.experts), "tensor"), sequence_parallel
    )
    network = Network(model, layouts, _floating(dtype), capacity)

    def block(x: Array, w: Any) -> tuple[Array, None]:
        positions = jnp.arange(sequence)
        kernel: Any = fused_attention if fused else attention
        return network.block(x, w, positions, lambda *qkv: kernel(*qkv, positions, model.window)), None

    layer = jax.checkpoint(block, policy=REMAT[remat], prevent_cse=not scan) if REMAT[remat] else block

    def loss(params: Any, tokens: Array, targets: Array) -> Array:
        x = network.embed(params, tokens, jnp.arange(sequence))
        if scan:
            x, _ = lax.scan(layer, x, params["blocks"])
        for w in () if scan else params["blocks"]:
            x, _ = layer(x, w)
        return _cross_entropy(network.logits(params, x), targets) / accumulation

    def train(params: Any, state: Any, tokens: Array, targets: Array) -> Any:
        def add_part(totals: Any, part: Any) -> Any:
            return jax.tree.map(jnp.add, totals, jax.value_and_grad(loss)(params, *part)), None

        if accumulation == 1:
            value, grads = jax.value_and_grad(loss)(params, tokens, targets)
        else:
            zeros = jnp.zeros((), jnp.float32), jax.tree.map(jnp.zeros_like, params)
            (value, grads), _ = lax.scan(add_part, zeros, (tokens, targets))
        return *_adamw(params, state, grads), value

    params, specs = _abstract(model, layouts, param_dtype, scan)
    state = {"count": jax.ShapeDtypeStruct((), jnp.int32), "mu": params, "nu": params}
    state_specs = {"count": PartitionSpec(), "mu": specs, "nu": specs}
    parts = (accumulation,) * (accumulation > 1)
    tokens = jax.ShapeDtypeStruct((*parts, batch // accumulation, sequence), jnp.int32)
    token_spec = layouts.spec("_ " * len(parts) + "batch length")
    in_specs, out_specs = (specs, state_specs, token_spec, token_spec), (specs, state_specs, PartitionSpec())
    args = params, state, tokens, tokens
    return Workload(model, train, args, layouts.axes, in_specs, out_specs, (0, 1), batch * sequence)


def decode_step(
    model: ModelLike, *, batch: int, sequence: int, axes: Sequence[str] | None = None, dtype: Any = "bfloat16"
) -> Workload:
    """One more token for each of `batch` sequences, against a KV cache of `sequence` positions."""
    model = load(model)
    _require_sizes(model, batch, sequence)
    layouts = Layouts(axes or ("data", *["expert"] * bool(model.experts), "tensor"))
    network = Network(model, layouts, _floating(dtype), length="_", residual="_")

    def decode(params: Any, cache: Any, tokens: Array, position: Array) -> Any:
        position = jnp.clip(position, 0, sequence - 1)

        def block(carry: Any, layer: Any) -> Any:
            (x, cache), (index, w) = carry, layer
            written = {}

            def attend(q: Array, k: Array, v: Array) -> Array:
                for name, new in (("k", k), ("v", v)):
                    written[name] = lax.dynamic_update_slice(
                        cache[name], new[None], (index, 0, position, 0, 0)
                    )
                return attention(q, written["k"][index], written["v"][index], position[None], model.window)

            return (network.block(x, w, position[None], attend), written), None

        x = network.embed(params, tokens[:, None], position[None])
        (x, cache), _ = lax.scan(block, (x, cache), (jnp.arange(model.layers), params["blocks"]))
        return cache, network.logits(params, x)[:, 0].argmax(-1).astype(jnp.int32)

    params, specs = _abstract(model, layouts, dtype, scan=True)
    shape = model.layers, batch, sequence, model.kv_heads, model.head_dim
    cache = dict.fromkeys("kv", jax.ShapeDtypeStruct(shape, network.dtype))
    args = params, cache, jax.ShapeDtypeStruct((batch,), jnp.int32), jax.ShapeDtypeStruct((), jnp.int32)
    carried = dict.fromkeys("kv", layouts.spec("_ batch length features _")), layouts.spec("batch")
    return Workload(
        model, decode, args, layouts.axes, (specs, *carried, PartitionSpec()), carried, (1,), batch
    )


def _require_sizes(model: Transformer, batch: int, sequence: int) -> None:
    require_count(batch, "batch")
    require_count(sequence, "sequence")
    if 0 < model.learned_positions < sequence:
        raise ShardsimError(
            f"{model.name} has learned {model.learned_positions:,} positions, fewer than a sequence of "
            f"{sequence:,}. Shorten the sequence, or give the model more (n_positions in a config.json)."
        )


def _floating(dtype: Any) -> Any:
    found = as_dtype(dtype)
    if not jnp.issubdtype(found, jnp.floating) or found.itemsize not in (2, 4):
        raise ShardsimError(f"The models cannot work in {found}. Use bfloat16, float16 or float32.")
    return found


def _abstract(model: Transformer, layouts: Layouts, dtype: Any, scan: bool) -> tuple[Any, Any]:
    weights, dtype = weights_of(model, scan), _floating(dtype)
    params = jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, dtype), weights)
    return params, jax.tree.map(lambda weight: layouts.spec(weight.dims), weights)


@functools.partial(jax.checkpoint, prevent_cse=False)
def _cross_entropy(logits: Array, targets: Array) -> Array:
    wide = logits.astype(jnp.float32)
    # A mask, unlike a lookup, leaves a split vocabulary where it is.
    right = jnp.where(jnp.arange(wide.shape[-1]) == targets[..., None], wide, 0).sum(-1)
    return (jax.nn.logsumexp(wide, -1) - right).mean()


def _adamw(params: Any, state: Any, grads: Any, rate: float = 3e-4, decay: float = 0.1) -> tuple[Any, Any]:
    count = state["count"] + 1
    mu = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state["mu"], grads)
    nu = jax.tree.map(lambda n, g: 0.95 * n + 0.05 * g * g, state["nu"], grads)
    mu_scale, nu_scale = 1 / (1 - 0.9**count), 1 / (1 - 0.95**count)

    def updated(p: Array, m: Array, n: Array) -> Array:
        return (p - rate * (m * mu_scale / (jnp.sqrt(n * nu_scale) + 1e-8) + decay * p)).astype(p.dtype)

    return jax.tree.map(updated, params, mu, nu), {"count": count, "mu": mu, "nu": nu}
