"""Which mesh axes split each kind of dimension."""

from collections.abc import Sequence

import jax
from jax.sharding import PartitionSpec

from shardsim.errors import ShardsimError, unknown

AXES = ("data", "fsdp", "expert", "sequence", "tensor")
"""Major first: the later an axis, the more it needs fast wires."""

_SPLITS = {
    "batch": ("data", "fsdp", "expert"),
    "groups": ("data", "fsdp"),  # the batch, while its tokens visit their experts
    "length": ("sequence",),
    "residual": ("sequence",),  # the length, between blocks
    "features": ("tensor",),  # heads, an MLP's hidden units, the vocabulary
    "experts": ("expert",),
    "stored": ("fsdp", "expert"),  # a weight's width, gathered for each use
    "expert_stored": ("fsdp",),
    "_": (),
}


class Layouts:
    """Turns names such as `"batch length features"` into specs on the axes that the mesh has."""

    def __init__(self, axes: Sequence[str], sequence_parallel: bool = False) -> None:
        self.axes = (axes,) if isinstance(axes, str) else tuple(axes)
        for axis in self.axes:
            if axis not in AXES:
                raise ShardsimError(unknown("axis of a model's mesh", axis, AXES))
        splits = _SPLITS | {"residual": ("sequence", "tensor")} if sequence_parallel else _SPLITS
        self._splits = {name: tuple(a for a in split if a in self.axes) for name, split in splits.items()}

    def spec(self, dims: str) -> PartitionSpec:
        return PartitionSpec(*(self._splits[dim] or None for dim in dims.split()))

    def pin(self, x: jax.Array, dims: str) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, self.spec(dims))

    def gathered(self, x: jax.Array, dims: str) -> jax.Array:
        """Pins a weight for its use, and leaves its gradient free to take the stored layout."""
        pin = jax.custom_jvp(lambda x: self.pin(x, dims))
        pin.defjvp(lambda primals, tangents: (pin(*primals), tangents[0]))
        return pin(x)
