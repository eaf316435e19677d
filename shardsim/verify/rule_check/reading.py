"""Reads layouts in whichever notation a rule or a test has written them."""

from typing import Any

from jax.sharding import NamedSharding, PartitionSpec

from shardsim.layout.axes import Shape
from shardsim.layout.mesh import Mesh
from shardsim.layout.tensor import Tensor


def is_layout(value: Any) -> bool:
    """True of one tensor's layout, and false of a list of those."""
    return isinstance(value, Tensor | PartitionSpec | NamedSharding | str) or (
        isinstance(value, tuple | list) and all(hasattr(entry, "__index__") for entry in value)
    )


def read_tensor(layout: Any, shape: Shape, mesh: Mesh) -> Tensor:
    """`shape` is for the notations that have none of their own."""
    if not isinstance(layout, Tensor):
        layout = Tensor(layout) if isinstance(layout, str) else Tensor(shape, layout)
    return layout.on(mesh)
