"""Runs a jaxpr of the commonest primitives in NumPy. On tiny blocks, XLA's compile is all the cost."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal

_DTYPES = ("float32", "float64", "int32", "int64", "bool")
"""Those whose arithmetic NumPy and XLA agree on."""
_UFUNCS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
_REDUCTIONS = {"reduce_sum": np.add, "reduce_max": np.maximum, "reduce_min": np.minimum}


def _dot_general(x: np.ndarray, y: np.ndarray, *, dimension_numbers: Any, **_: Any) -> np.ndarray:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    shared = dict(zip((*y_summed, *y_batch), (*x_summed, *x_batch)))
    left, right = list(range(x.ndim)), [shared.get(dim, x.ndim + dim) for dim in range(y.ndim)]
    return np.einsum(x, left, y, right, [*x_batch, *(d for d in left + right if d not in shared.values())])


def _broadcast(x: np.ndarray, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    new = [dim for dim in range(len(shape)) if dim not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x.transpose(np.argsort(broadcast_dimensions)), new), shape)


_PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: lambda x, y, ufunc=ufunc, **_: ufunc(x, y) for name, ufunc in _UFUNCS.items()},
    **{
        name: lambda x, axes, ufunc=ufunc, **_: ufunc.reduce(x, tuple(axes))
        for name, ufunc in _REDUCTIONS.items()
    },
    "dot_general": _dot_general,
    "broadcast_in_dim": _broadcast,
    "transpose": lambda x, permutation: x.transpose(permutation),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "squeeze": lambda x, dimensions: x.squeeze(tuple(dimensions)),
    "reshape": lambda x, new_sizes, dimensions, **_: (x.transpose(dimensions) if dimensions else x).reshape(
        new_sizes
    ),
}


def can_interpret(closed: Any) -> bool:
    def knows(equation: Any) -> bool:
        if equation.primitive.name == "jit":
            return can_interpret(equation.params["jaxpr"])
        dtypes = {str(var.aval.dtype) for var in (*equation.invars, *equation.outvars)}
        return equation.primitive.name in _PRIMITIVES and len(dtypes) == 1 and dtypes.issubset(_DTYPES)

    return not closed.jaxpr.effects and all(map(knows, closed.jaxpr.eqns))


def interpret(closed: Any, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.constvars, closed.consts)) | dict(zip(jaxpr.invars, arrays))

    def read(var: Any) -> np.ndarray:
        return np.asarray(var.val if isinstance(var, Literal) else known[var], var.aval.dtype)

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(read, equation.invars))
        if name == "jit":
            known.update(zip(equation.outvars, interpret(equation.params["jaxpr"], operands)))
        else:
            with np.errstate(all="ignore"):
                known[equation.outvars[0]] = _PRIMITIVES[name](*operands, **equation.params)
    return list(map(read, jaxpr.outvars))
