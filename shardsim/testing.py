"""Meshes and assertions for tests of sharded code. Only `over_meshes` needs pytest."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from shardsim.cost.units import read_quantity
from shardsim.errors import ShardsimError, unknown
from shardsim.layout.axes import effective
from shardsim.layout.mesh import Mesh, MeshLike, mesh_shapes
from shardsim.layout.tensor import Tensor
from shardsim.planning.infer import OpStep
from shardsim.planning.plan import Plan
from shardsim.planning.resharding import hops
from shardsim.planning.step import Collective, Step
from shardsim.program.arguments import is_array, path_name
from shardsim.runtime.devices import devices_for
from shardsim.runtime.run import plan_of
from shardsim.verify.check import check
from shardsim.verify.hlo_traffic import KINDS
from shardsim.verify.report import Report
from shardsim.verify.rule_check import RuleReport, verify_rule
from shardsim.verify.rule_check.reading import is_layout, read_tensor
from shardsim.words import first_of, format_bytes

__all__ = [
    "assert_bytes_within",
    "assert_layout",
    "assert_matches_xla",
    "assert_memory_within",
    "assert_no_all_gather",
    "assert_no_collectives",
    "assert_rule_holds",
    "make_mesh",
    "over_meshes",
]
__tracebackhide__ = True  # pytest then shows the failing line of the test, not of this file

_MOST_LISTED = 8


def make_mesh(shape: MeshLike) -> jax.sharding.Mesh:
    """A JAX mesh such as `"2x4"` or `{"data": 8}`: on accelerators if there are enough, else on the CPU."""
    mesh = Mesh.of(shape)
    return devices_for(mesh).mesh.update(axis_types=mesh.axis_types)


def over_meshes(*shapes: MeshLike, devices: int | None = None, axes: Sequence[str] = ("x", "y")) -> Any:
    """Runs a test once for each shape of its `mesh` fixture, and for each way to put `devices` on `axes`."""
    import pytest

    meshes = [Mesh.of(shape) for shape in (*shapes, *(() if devices is None else mesh_shapes(devices, axes)))]
    if not meshes:
        raise ShardsimError("over_meshes needs shapes, as in over_meshes('2x4', '8'), or devices=8.")
    return pytest.mark.parametrize("mesh", meshes, indirect=True, ids=str)


def assert_matches_xla(
    subject: OpStep | Plan, *arrays: Any, values: bool = True, traffic: bool = True, seed: int = 0
) -> Report:
    """The layouts, traffic and values are XLA's. A comparison that could not be made is a failure too."""
    report = check(subject, *arrays, seed=seed, compare_values=values)
    verdicts = {"layouts": report.layouts_match}
    verdicts |= {"values": report.values_match} if values else {}
    verdicts |= {"traffic": report.traffic_matches} if traffic else {}
    if faults := [
        f"{what} {'not compared' if ok is None else 'not equal'}" for what, ok in verdicts.items() if not ok
    ]:
        _, *details = repr(report).split("\n  ")
        raise _failure(f"Does not match XLA on {report.devices}: {', '.join(faults)}.", details, most=None)
    return report


def assert_layout(subject: Any, expected: Any) -> None:
    """The results of a step or plan, or a pytree of arrays or `Tensor`s, have the `expected` layouts.

    `expected` is a `PartitionSpec`, a dims_mapping or a tensor's text; or a prefix pytree of those.
    """
    if isinstance(subject, Plan):
        subject = subject.out_tree.unflatten(subject.results)
    elif isinstance(subject, Step):
        subject = subject.results
    wanted: list[Any] = []

    def spread(layout: Any, part: Any) -> None:
        wanted.extend(layout for _ in jax.tree.leaves(part))

    try:
        jax.tree.map(spread, expected, subject, is_leaf=lambda x: x is None or is_layout(x))
    except ValueError as error:
        raise ShardsimError(
            f"The expected layouts must be one for all, or shaped like the results: {error}"
        ) from None
    leaves = jax.tree.leaves_with_path(subject)
    if not leaves:
        raise ShardsimError("There is nothing to compare. Pass a step, a plan, arrays or tensors.")
    faults = [
        f"{_result_name(path)} is {fault}"
        for (path, leaf), layout in zip(leaves, wanted)
        if (fault := _layout_fault(leaf, layout))
    ]
    if faults:
        raise _failure(f"{len(faults)} of {len(leaves)} layouts are not as expected.", faults)


def _result_name(path: Sequence[Any]) -> str:
    name = path_name(path)
    return f"result {name}".strip() if name.isdigit() or not name else name


def _layout_fault(leaf: Any, layout: Any) -> str | None:
    if not (isinstance(leaf, Tensor) or is_array(leaf)):
        raise ShardsimError(f"A {type(leaf).__name__} has no layout. Pass a step, a plan, arrays or tensors.")
    got = leaf if isinstance(leaf, Tensor) else Tensor.of(leaf)
    if got.mesh is None:
        return f"{got} on no mesh, not {layout}"
    read = read_tensor(layout, got.shape, got.mesh)
    wanted = Tensor.bound(got.mesh, read.shape, read.layout, got.dtype, read.owed, read.reduction or "sum")
    ours, theirs = ((x.shape, effective((*x.layout, x.owed)), x.reduction) for x in (got, wanted))
    return None if ours == theirs else f"{got}, not {wanted}"


def assert_no_collectives(
    subject: Step | Plan, *kinds: str, over: str | None = None, above: int | str = 0
) -> None:
    """There is no collective of these kinds (of any, if none is named).

    With `over`, only those over that mesh axis count. With `above`, only those that send more in one call.
    """
    plan = _trusted(subject)
    for kind in set(kinds) - set(KINDS):
        raise ShardsimError(unknown("collective", kind, KINDS))
    axis, least = over and plan.mesh.axis(over).name, _bytes(above)
    found = [
        collective
        for collective in subject.collectives
        if collective.kind in (kinds or KINDS)
        and (not axis or axis in collective.whole_axes)
        and (not least or collective.bytes_sent > least)
    ]
    if found:
        what = " or ".join(kinds or ["collective"]) + (f" over {axis}" if axis else "")
        raise _failure(f"Expected no {what} on mesh {plan.mesh}, found {len(found)}.", _largest_first(found))


def assert_no_all_gather(subject: Step | Plan, *, over: str | None = None, above: int | str = 0) -> None:
    assert_no_collectives(subject, hops.ALL_GATHER, over=over, above=above)


def assert_bytes_within(subject: Step | Plan, budget: int | str) -> None:
    """One device sends no more than `budget`, such as `"40MB"`, in one call."""
    _trusted(subject)
    if subject.bytes_sent > (limit := _bytes(budget)):
        raise _failure(
            f"Each device sends {_over(subject.bytes_sent, limit)}.", _largest_first(subject.collectives)
        )


def assert_memory_within(subject: OpStep | Plan, budget: int | str) -> None:
    """The estimated peak on one device is no more than `budget`, such as `"80GB"`."""
    memory = _trusted(plan_of(subject)).memory
    if memory.peak > (limit := _bytes(budget)):
        rows = [
            f"{format_bytes(held.bytes)}: {held.name} {held.tensor}"
            + (f" at {held.source}" if held.source else "")
            for held in memory.largest(_MOST_LISTED)
        ]
        where = f", at {memory.peak_source}" if memory.peak_source else ""
        raise _failure(f"Each device's memory peaks at {_over(memory.peak, limit)}{where}.", rows)


def assert_rule_holds(fn: Any, rule: Any, *inputs: Any, complete: bool = False, **options: Any) -> RuleReport:
    """`verify_rule` finds no counterexample and, if the rule is to be `complete`, no missed layout."""
    report = verify_rule(fn, rule, *inputs, find_missed=complete, **options)
    if not report.ok:
        raise AssertionError(repr(report))
    if complete and report.missed:
        raise _failure(
            f"The rule for {report.name} holds, but misses sound layouts.", map(str, report.missed)
        )
    return report


def _trusted(subject: Step | Plan) -> Plan:
    """The subject's plan, with a warning if its figures are rough."""
    plan = subject.plan if isinstance(subject, Step) else plan_of(subject)
    steps = [subject] if isinstance(subject, Step) else plan.unknown
    for doubt in dict.fromkeys(step.doubt for step in steps):
        if doubt:
            warnings.warn(f"This assertion rests on a rough figure: {doubt}.", stacklevel=3)
    return plan


def _bytes(size: int | str) -> float:
    return 0 if size == 0 else read_quantity(size, "a number of bytes")


def _over(size: int, limit: float) -> str:
    return f"{format_bytes(size)}, {format_bytes(size - limit)} over the budget of {format_bytes(limit)}"


def _largest_first(collectives: Iterable[Collective]) -> list[str]:
    return [
        f"{each}{f' at {each.source}' if each.source else ''}: {each.reason}"
        for each in sorted(collectives, key=lambda each: -each.total_bytes)
    ]


def _failure(head: str, details: Iterable[str], most: int | None = _MOST_LISTED) -> AssertionError:
    return AssertionError("\n  ".join([head, *(first_of(details, most) if most else details)]))
