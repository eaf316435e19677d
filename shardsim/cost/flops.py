"""The arithmetic of matrix products, convolutions and kernels. Other ops wait only for memory."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from shardsim.layout.axes import Shape, ceil_div
from shardsim.planning.partitioning import Partition
from shardsim.rules.op import Family, Op

_ROW_TILE = 8


class Product(NamedTuple):
    """`batch` products of a `rows` by `depth` matrix with a `depth` by `columns` one."""

    batch: int
    rows: int
    depth: int
    columns: int

    @property
    def flops(self) -> int:
        return 2 * prod(self)

    def padded(self, tile: int) -> "Product":
        """A matrix unit holds a square tile of one operand, and streams the other past it."""
        streamed, held = sorted((self.rows, self.columns))
        sizes = (streamed, min(tile, _ROW_TILE)), (self.depth, tile), (held, tile)
        return Product(self.batch, *(ceil_div(size, unit) * unit for size, unit in sizes))


def is_heavy(op: Op) -> bool:
    return op.family in (Family.DOT, Family.CONVOLUTION) or is_kernel(op)


def is_kernel(op: Op) -> bool:
    """It states its own FLOPs, as a `pallas_call` does."""
    return op.params.get("cost_estimate") is not None


def local_shapes(op: Op, part: Partition) -> list[Shape]:
    """The blocks that one device works on, operands first."""
    return [*(held.block for held in part.inputs), *part.output_blocks(op)]


def flops_of(op: Op, shapes: Sequence[Shape], tile: int = 1) -> float:
    """Of a heavy op on blocks of these shapes, padded to the matrix unit's `tile`."""
    if is_kernel(op):
        return op.params["cost_estimate"].flops * _share(op, shapes)
    return _product(op, shapes).padded(tile).flops


def _product(op: Op, shapes: Sequence[Shape]) -> Product:
    left, right, result = shapes
    if op.family is Family.CONVOLUTION:
        features = right[op.params["dimension_numbers"].rhs_spec[0]] or 1
        # The zeros of a dilated image, as in a strided convolution's gradient, are skipped.
        rows = prod(result) // features // prod(op.params["lhs_dilation"])
        return Product(1, rows, prod(right) // features, features)
    (summed, right_summed), (batch, right_batch) = op.params["dimension_numbers"]
    return Product(
        prod(left[dim] for dim in batch),
        prod(size for dim, size in enumerate(left) if dim not in (*summed, *batch)),
        prod(left[dim] for dim in summed),
        prod(size for dim, size in enumerate(right) if dim not in (*right_summed, *right_batch)),
    )


def _share(op: Op, shapes: Sequence[Shape]) -> float:
    """How much of the op these blocks are: the product of its factors' shares."""
    shares: dict[int, float] = {}
    tensors = zip((*op.rule.operands, *op.rule.results), op.shapes, shapes) if op.rule else ()
    dims = [dim for tensor in tensors for dim in zip(*tensor)]
    for factors, size, block in sorted(dims, key=lambda dim: len(dim[0])):
        if unknown := [factor for factor in factors if factor not in shares]:
            known = prod(shares.get(factor, 1) for factor in factors)
            shares |= dict.fromkeys(unknown, 1.0) | {unknown[0]: block / size / known if size * known else 0}
    return prod(shares.values())
