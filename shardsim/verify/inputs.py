"""Seeded inputs that are valid for the program that takes them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shardsim.layout.dtypes import is_key
from shardsim.planning.infer import OpStep
from shardsim.planning.plan import Plan
from shardsim.program.graph import Program
from shardsim.program.handmade import Graph
from shardsim.rules.indexing import SCATTERS, lookup_of
from shardsim.rules.op import Op, Type

_LARGEST_INTEGER = 50


def random_inputs(subject: OpStep | Plan | Graph, seed: int = 0) -> list[Any]:
    """One array for each input, in order. Integers stay within whatever they may index."""
    return next(candidate_inputs(subject, seed))


def candidate_inputs(subject: OpStep | Plan | Graph, seed: int) -> Iterator[list[Any]]:
    """Signed values first; then, for programs that make NaN of those, ever tamer ones."""
    if isinstance(subject, OpStep):
        types, ops = list(subject.call.operands), [subject.call]
    elif graph := (subject if isinstance(subject, Graph) else subject.graph):
        types, ops = [graph.types[name] for name in graph.inputs], [call.op for call in graph.calls]
    else:
        assert isinstance(subject, Plan)
        types, ops = _argument_types(subject.program), list({node.op for node in subject.program.nodes})
    limit = min((size for op in ops for size in _indexed_sizes(op)), default=None)
    # Zero padding would go unnoticed in a maximum of values that are not all negative.
    low, high = (-2.0, -0.5) if [op.name for op in ops] == ["max"] else (-1.0, 1.0)
    is_traced = isinstance(subject, Plan) and not subject.graph
    for floats in (low, high), (0.1, 1.0), None:
        rng = np.random.default_rng(seed)
        yield [_draw(rng, kind, floats, limit, is_traced) for kind in types]


def _argument_types(program: Program) -> list[Type]:
    return [program.types[value] for value in program.body.parameters]


def _indexed_sizes(op: Op) -> Sequence[int]:
    if op.name == "embedding":
        return op.shapes[1][:1]
    if op.name == "gather" or op.name in SCATTERS:
        return [op.shapes[0][dim] for dim in lookup_of(op).single]
    return []


def _draw(
    rng: np.random.Generator,
    kind: Type,
    floats: tuple[float, float] | None,
    limit: int | None,
    is_traced: bool,
) -> Any:
    shape, dtype = kind
    if is_key(dtype):
        data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(shape, dtype))
        return jax.random.wrap_key_data(rng.integers(0, 2**32, data.shape, np.uint32), dtype=dtype)
    if dtype == np.bool_:
        return np.asarray(rng.random(shape) < 0.5)
    if jnp.issubdtype(dtype, jnp.integer):
        if limit or is_traced:
            largest = max(min(limit or 8, jnp.iinfo(dtype).max), 1)
            return np.asarray(rng.integers(0 if shape else min(1, largest - 1), largest, shape)).astype(dtype)
        wide = 2**40 if dtype.itemsize == 8 else 0  # shows any narrowing to 32 bits
        return np.asarray(
            rng.integers(max(-_LARGEST_INTEGER, jnp.iinfo(dtype).min), _LARGEST_INTEGER, shape) + wide
        ).astype(dtype)
    values = rng.uniform(*(floats or (0.1, 0.9)), shape)
    if dtype.kind == "c":
        values = values + 1j * rng.uniform(-1, 1, shape)
    if is_traced and len(shape) > 1:  # keeps a chain of products from overflowing
        values = values / max(math.sqrt(shape[-2]) if floats and floats[0] < 0 else shape[-2], 1)
        if floats is None and shape[-1] == shape[-2]:  # positive definite
            values = (values + values.mT.conj()) / 2 + 2 * np.eye(shape[-1])
    return np.asarray(values).astype(dtype)
