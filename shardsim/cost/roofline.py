"""How long each kernel takes on one device: by its FLOPs, and by the bytes that it moves."""

import functools
from math import prod

import numpy as np
from jax import lax

from shardsim.cost.chips import Chip
from shardsim.cost.flops import flops_of, is_kernel, local_shapes
from shardsim.cost.kernels import kernels_of
from shardsim.cost.sizes import bytes_of, local_bytes
from shardsim.planning.partitioning import Partition
from shardsim.planning.plan import Plan
from shardsim.program.graph import Program
from shardsim.rules.op import Op

_FULL_PRECISION_PASSES = 6


def roofline(plan: Plan, chip: Chip) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each kernel: its FLOPs, the seconds that they take, and the seconds that its bytes take."""
    kernels, nodes = kernels_of(plan.program), plan.program.nodes
    moved = np.bincount(kernels.movers, local_bytes(plan)[kernels.moved], len(kernels.nodes)).astype(float)
    flops, computing = np.zeros((2, len(kernels.nodes)))

    work = functools.cache(functools.partial(work_of, chip))
    if kernels.heavy:
        rows = [kernel for kernel, _ in kernels.heavy]
        found = [work(nodes[index].op, plan.partitions[index]) for _, index in kernels.heavy]
        flops[rows], computing[rows], moved[rows] = np.array(found, float).T
    return flops, computing, moved / (chip.memory_bandwidth * chip.efficiency.memory) + chip.launch_seconds


def work_of(chip: Chip, op: Op, part: Partition) -> tuple[float, float, float]:
    """A heavy op's FLOPs on one device, the seconds that they take, and the bytes that it moves."""
    shapes = local_shapes(op, part)
    size = sum(bytes_of(shape, kind.dtype) for shape, kind in zip(shapes, (*op.operands, *op.results)))
    return flops_of(op, shapes), flops_of(op, shapes, chip.tile) / _rate_of(op, chip), size


def _rate_of(op: Op, chip: Chip) -> float:
    """The FLOPs a second that a heavy op reaches."""
    rate = chip.flops * chip.efficiency.matmul * (chip.efficiency.kernel if is_kernel(op) else 1)
    if op.operands[0].dtype.itemsize < 4:
        return rate
    precision = op.params.get("precision")
    is_full = isinstance(precision, tuple) and lax.Precision.HIGHEST in precision
    return rate * chip.f32_speed / (_FULL_PRECISION_PASSES if is_full else 1)


def needed_flops(plan: Plan) -> np.ndarray:
    """For each kernel, the FLOPs of all devices, less padding, repetition and rematerialisation."""
    flops, manual = _needed_flops(plan.program)
    flops = flops.copy()
    for axes, rows in manual.items():
        flops[rows] *= prod(plan.mesh.shape[name] for name in axes)
    return flops


@Program.derives
def _needed_flops(program: Program) -> tuple[np.ndarray, dict[frozenset[str], list[int]]]:
    kernels = kernels_of(program)
    flops = np.zeros(len(kernels.nodes))
    manual: dict[frozenset[str], list[int]] = {}
    whole = functools.cache(lambda op: flops_of(op, op.shapes))
    for kernel, index in kernels.heavy:
        node = program.nodes[index]
        stacks = (str(origin.equation.source_info.name_stack) for origin in node.origin.chain())
        if not any("rematted_computation" in stack for stack in stacks):
            flops[kernel] = whole(node.op)
            manual.setdefault(node.manual, []).append(kernel)
    return flops, manual
