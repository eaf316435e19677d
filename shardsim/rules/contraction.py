"""Matrix products and convolutions."""

from collections.abc import Hashable
from typing import Any

from shardsim.rules.op import Block, Family, Op
from shardsim.rules.registry import JAX_VERSION, kernel_for, rule_for
from shardsim.rules.rule import Rule, make_rule
from shardsim.rules.windows import Window


@rule_for("dot_general", family=Family.DOT)
def dot_general(op: Op) -> Rule:
    contracted, batch = op.params["dimension_numbers"]
    operands, free = [], []
    for side, operand in enumerate(op.operands):
        labels: list[Hashable] = [("free", side, dim) for dim in range(len(operand.shape))]
        for kind, dims in (("batch", batch[side]), ("sum", contracted[side])):
            for index, dim in enumerate(dims):
                labels[dim] = (kind, index)
        operands.append(labels)
        free += [label for dim, label in enumerate(labels) if label == ("free", side, dim)]
    result = [*(("batch", index) for index in range(len(batch[0]))), *free]
    return make_rule(operands, [result], op.shapes, reduced=[("sum", i) for i in range(len(contracted[0]))])


@rule_for("conv_general_dilated", family=Family.CONVOLUTION)
def convolution(op: Op) -> Rule:
    """A spatial dimension of the input is its windows times their size, the larger one major."""
    specs = op.params["dimension_numbers"]
    image, kernel, result = ([shape[dim] for dim in spec] for shape, spec in zip(op.shapes, specs))
    batch_groups, feature_groups = op.params["batch_group_count"], op.params["feature_group_count"]
    labels: list[list[list[Hashable]]] = [[[] for _ in shape] for shape in op.shapes]
    sizes: dict[Hashable, int] = {}

    def factor(label: Hashable, size: int, *dims: int | None) -> None:
        """`dims` are the image's, kernel's and result's, each in its canonical order."""
        if size > 1:
            sizes[label] = size
            for tensor, spec, dim in zip(labels, specs, dims):
                if dim is not None:
                    tensor[spec[dim]].append(label)

    spatial = range(2, len(image))
    factor("batch groups", batch_groups, 0, 0, 1)
    factor("batch", result[0], 0, None, 0)
    for dim in spatial:
        left = image[dim]
        parts = [("windows", result[dim], None, dim), ("window", kernel[dim], dim, None)]
        for kind, size, *dims in parts if result[dim] >= kernel[dim] else reversed(parts):
            if left == 1 and JAX_VERSION >= (0, 11):  # it still counts towards its own tensor's size
                factor(("alone", dim), size, None, *dims)
            factor((kind, dim), min(left, size), dim, *dims)
            left //= max(min(left, size), 1)
    factor("feature groups", feature_groups, 1, 0, 1)
    factor("in", kernel[1], 1, 1, None)
    factor("out", result[1] // (batch_groups * feature_groups), None, 0, 1)
    tensors = [[dim or None for dim in tensor] for tensor in labels]
    reduced = ["in", *(("window", dim) for dim in spatial)]
    windows = zip(spatial, convolution_windows(op))
    shifted = [("windows", dim) for dim, window in windows if JAX_VERSION < (0, 11) or window != Window()]
    shifted += [("alone", dim) for dim in spatial]
    return make_rule(tensors[:2], tensors[2:], (), sizes=sizes, reduced=reduced, shifted=shifted)


def convolution_windows(op: Op) -> list[Window]:
    """One for each spatial dimension."""
    params = op.params
    sizes = [op.shapes[1][dim] for dim in params["dimension_numbers"].rhs_spec[2:]]
    rows = zip(
        sizes, params["window_strides"], params["padding"], params["lhs_dilation"], params["rhs_dilation"]
    )
    return [Window(size, stride, low, high, *dilations) for size, stride, (low, high), *dilations in rows]


@kernel_for("conv_general_dilated")
def _convolution_block(block: Block, image: Any, kernel: Any) -> Any:
    """A split spatial dimension arrives with its halo, already padded and dilated."""
    op, params = block.op, block.op.params
    image_dims, kernel_dims, result_dims = params["dimension_numbers"]
    prepared = [
        block.is_split(1, k) or block.is_split(-1, r) for k, r in zip(kernel_dims[2:], result_dims[2:])
    ]
    # Where groups are split, each device runs its own share of them.
    batch_groups = params["batch_group_count"]
    if batch_groups > 1:
        batch_groups = batch_groups * kernel.shape[kernel_dims[0]] // op.shapes[1][kernel_dims[0]]
    return op.bind(
        image,
        kernel,
        padding=tuple((0, 0) if done else pad for done, pad in zip(prepared, params["padding"])),
        lhs_dilation=tuple(1 if done else gap for done, gap in zip(prepared, params["lhs_dilation"])),
        feature_group_count=image.shape[image_dims[1]] // kernel.shape[kernel_dims[1]],
        batch_group_count=batch_groups,
    )
