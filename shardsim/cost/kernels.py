"""The work of each fused group of ops on one device: its FLOPs, and the bytes that it moves."""

import functools
from dataclasses import dataclass
from math import prod

import numpy as np
from jax import lax

from shardsim.cost.chips import Chip
from shardsim.cost.flops import flops_of, is_heavy, is_kernel, local_shapes
from shardsim.cost.fusion import fusion_of, is_cut, is_in_place
from shardsim.cost.sizes import bytes_of, local_bytes
from shardsim.planning.partitioning import Partition
from shardsim.planning.plan import Plan
from shardsim.program.graph import Node, Program, Scope, Value
from shardsim.rules.op import Family, Op

_FREE = (Family.HANDOVER, Family.CONTROL, Family.COLLECTIVE)
_FULL_PRECISION_PASSES = 6


@dataclass(frozen=True)
class Kernels:
    """Each is named by the node that writes its result. No mesh changes them."""

    nodes: np.ndarray
    scopes: list[Scope]
    scope_numbers: np.ndarray
    heavy: list[tuple[int, int]]
    """(kernel, node) for those that keep the matrix unit busy."""
    movers: np.ndarray
    moved: np.ndarray
    """Kernel `movers[i]` reads or writes as many bytes as value `moved[i]` has."""


@Program.derives
def kernels_of(program: Program) -> Kernels:
    fusion = fusion_of(program)
    behind: dict[Value, set[Value]] = {value: set() for value in program.constants}
    scopes = {scope: None for node in program.nodes for scope in reversed(list(node.scope.outwards()))}
    nodes: list[int] = []
    heavy, pairs = [], []
    for index in fusion.nodes:
        node = program.nodes[index]
        reads = [behind.get(value, {value}) for value in fusion.inputs(node)]
        if index in fusion.fused:
            (result,) = node.outputs
            behind[result] = {result} if is_cut(node.op) and reads[0] else set().union(*reads)
        elif node.op.family not in _FREE:
            if is_heavy(node.op):
                heavy.append((len(nodes), index))
            else:
                pairs += [(len(nodes), value) for value in _moved(node, reads)]
            nodes.append(index)
    numbers = {scope: number for number, scope in enumerate(scopes)}
    scope_numbers = np.array([numbers[program.nodes[index].scope] for index in nodes], int)
    movers, moved = np.array(pairs, int).reshape(-1, 2).T
    return Kernels(np.array(nodes, int), list(scopes), scope_numbers, heavy, movers, moved)


def _moved(node: Node, reads: list[set[Value]]) -> list[Value]:
    """Lookups and updates touch only the rows that they name."""
    if is_in_place(node.op):
        update = node.inputs[2 if node.op.family is Family.SCATTER else 1]
        return [*set().union(*reads[1:]), update]
    if node.op.family is Family.GATHER:
        return [*reads[1], *node.outputs, *node.outputs]
    return [*set().union(*reads), *node.outputs]


def roofline(plan: Plan, chip: Chip) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each kernel: its FLOPs, the seconds that they take, and the seconds that its bytes take."""
    kernels, nodes = kernels_of(plan.program), plan.program.nodes
    moved = np.bincount(kernels.movers, local_bytes(plan)[kernels.moved], len(kernels.nodes)).astype(float)
    flops, computing = np.zeros((2, len(kernels.nodes)))

    @functools.cache
    def work(op: Op, part: Partition) -> tuple[float, float, float]:
        shapes = local_shapes(op, part)
        size = sum(bytes_of(shape, kind.dtype) for shape, kind in zip(shapes, (*op.operands, *op.results)))
        return flops_of(op, shapes), flops_of(op, shapes, chip.tile) / _rate(op, chip), size

    if kernels.heavy:
        rows = [kernel for kernel, _ in kernels.heavy]
        found = [work(nodes[index].op, plan.partitions[index]) for _, index in kernels.heavy]
        flops[rows], computing[rows], moved[rows] = np.array(found, float).T
    return flops, computing, moved / (chip.memory_bandwidth * chip.efficiency.memory) + chip.launch_seconds


def _rate(op: Op, chip: Chip) -> float:
    rate = chip.flops * (chip.efficiency.kernel if is_kernel(op) else chip.efficiency.matmul)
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
