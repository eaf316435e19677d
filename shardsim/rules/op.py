"""One use of an op: its types, its rule, and its work on one device's blocks."""

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from shardsim.layout.axes import Shape
from shardsim.layout.dtypes import DType
from shardsim.rules.rule import Rule


class Type(NamedTuple):
    shape: Shape
    dtype: DType


class Family(enum.Enum):
    """Ops that XLA propagates through and partitions alike."""

    ELEMENTWISE = enum.auto()
    CONSTRAINT = enum.auto()
    BROADCAST = enum.auto()
    TRANSPOSE = enum.auto()
    RESHAPE = enum.auto()
    CONCATENATE = enum.auto()
    FFT = enum.auto()
    SORT = enum.auto()
    REDUCE = enum.auto()
    ARG_REDUCE = enum.auto()
    DOT = enum.auto()
    CONVOLUTION = enum.auto()
    SLICE = enum.auto()
    WINDOW = enum.auto()
    WINDOW_SCATTER = enum.auto()
    REVERSE = enum.auto()
    ROLL = enum.auto()
    DYNAMIC_SLICE = enum.auto()
    DYNAMIC_UPDATE = enum.auto()
    GATHER = enum.auto()
    SCATTER = enum.auto()
    COLLECTIVE = enum.auto()
    """Written by the user inside `shard_map`."""
    HANDOVER = enum.auto()
    """Passes a value into or out of a loop, a branch, a barrier or the program."""
    CONTROL = enum.auto()
    """A loop or a branch. Its handovers have done the resharding."""
    BY_RULE = enum.auto()
    """Splits along whatever its rule allows."""
    REPLICATED = enum.auto()
    """Runs whole on every device."""


class Block(Protocol):
    """What a kernel may know about the blocks that it works on.

    Tensors are numbered operands first, so -1 is the last result.
    """

    @property
    def op(self) -> "Op": ...

    @property
    def shapes(self) -> Sequence[Shape]:
        """The shapes of the result blocks."""

    def is_split(self, tensor: int, dim: int) -> bool: ...

    def offset(self, tensor: int, dim: int) -> Any:
        """The global index at which this device's block starts."""

    def is_first_partial(self) -> Any:
        """True on one device of each group that holds partial results."""


Kernel = Callable[..., Any]
"""`kernel(block, *operand_blocks)` gives the result block, or a sequence of them."""


@dataclass(eq=False)
class Op:
    """Ops are interned within a program, so planning can memoise on their identity."""

    name: str
    params: Mapping[str, Any]
    operands: tuple[Type, ...]
    results: tuple[Type, ...]
    family: Family = Family.REPLICATED
    rule: Rule | None = None
    kernel: Kernel | None = None
    primitive: Any = None
    doubt: str | None = None
    """Why this op's cost is unknown or only rough."""

    @property
    def shapes(self) -> list[Shape]:
        return [tensor.shape for tensor in (*self.operands, *self.results)]

    @functools.cached_property
    def is_empty(self) -> bool:
        """Its results are plain arrays with no elements."""
        return bool(self.results) and all(
            0 in x.shape and isinstance(x.dtype, np.dtype) for x in self.results
        )

    @functools.cached_property
    def is_foldable(self) -> bool:
        """Shardy counts it as a constant if its operands are."""
        folded = Family.ELEMENTWISE, Family.BROADCAST, Family.RESHAPE, Family.SLICE
        is_random = self.name in ("random_bits", "random_split")
        return self.family in folded and len(self.results) == 1 and not is_random

    @functools.cached_property
    def is_pure(self) -> bool:
        """XLA may share it between equal uses, and move it out of a loop."""
        return self.family not in (Family.HANDOVER, Family.CONTROL) and self.doubt is None

    def bind(self, *operands: Any, **changed: Any) -> Any:
        """Applies the primitive, with some parameters changed to suit a block."""
        params = {**self.params, **changed}
        # Typed shardings speak of the global array; inside shard_map there is only the block.
        params |= {name: None for name in ("sharding", "out_sharding") if name in params}
        return self.primitive.bind(*operands, **params)

    def __repr__(self) -> str:
        return f"{self.name} {self.rule}"


def identity_of(reduction: str, dtype: DType) -> jax.Array:
    """The value that pads a reduction harmlessly."""
    if reduction in ("sum", "or", "xor"):
        return jnp.zeros((), dtype)
    if reduction == "prod":
        return jnp.ones((), dtype)
    if reduction == "and":
        return ~jnp.zeros((), dtype)
    if dtype == jnp.bool_:
        return jnp.asarray(reduction == "min")
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.asarray(jnp.iinfo(dtype).min if reduction == "max" else jnp.iinfo(dtype).max, dtype)
    # Some 8-bit floats have no infinity, and would turn it into NaN.
    largest = jnp.inf if dtype.itemsize > 1 else jnp.finfo(dtype).max
    return jnp.asarray(-largest if reduction == "max" else largest, dtype)
