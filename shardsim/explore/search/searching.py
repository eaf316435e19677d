"""`search`: from an unannotated function to a mesh, layouts and constraints."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from shardsim.cost.chip_files import ChipLike, limited_chip
from shardsim.cost.estimate import Estimate
from shardsim.errors import ShardingError, ShardsimError
from shardsim.explore.search.answer import Found
from shardsim.explore.search.asking import meshes_to_try, shaped_like, traced_for
from shardsim.explore.search.candidates import Score, ranked
from shardsim.explore.search.constraints import short_spec, specs_by_site
from shardsim.explore.search.contest import Contest
from shardsim.explore.search.placing import Placed, needed_constraints, place
from shardsim.explore.search.runners_up import runners_up
from shardsim.explore.search.task import Clock, Task
from shardsim.garbage import collecting_rarely
from shardsim.layout.mesh import Mesh, MeshLike
from shardsim.planning.predict import predict
from shardsim.program import annotations
from shardsim.program.constraining import constrained, moved_to, retraced
from shardsim.program.graph import Program
from shardsim.words import format_bytes

_MOST_PLACED = 4


class NothingFits(ShardsimError):
    """`least_memory` is the least that the search found, and a `memory_limit` that it can meet."""

    def __init__(self, message: str, least_memory: int = 0) -> None:
        super().__init__(message)
        self.least_memory = least_memory


@collecting_rarely()
def search(
    fn: Callable[..., Any],
    *args: Any,
    chip: ChipLike,
    devices: int | None = None,
    mesh: MeshLike | None = None,
    axes: Sequence[str] | None = None,
    memory_limit: float | str | None = None,
    donate_argnums: int | Sequence[int] = (),
    in_specs: Any = None,
    out_specs: Any = None,
    keep_constraints: bool = True,
    tolerance: float = 0.05,
    time_limit: float | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Found:
    """The mesh, layouts and constraints with the least estimated step time, with no devices and no compile.

    Of those within `tolerance` of the least time, it takes the one that sends least. Give `devices`,
    and perhaps names for the `axes`, or one `mesh`. What `in_specs`, `out_specs`, the arguments and
    the function's own constraints fix stays fixed; `None` in a spec tree leaves that part free,
    and `keep_constraints=False` drops the constraints.
    After `time_limit` seconds it finishes the best so far. `progress(done, total)` is called as it goes.
    """
    clock, chip = Clock(time_limit), limited_chip(chip, memory_limit)
    if isinstance(tolerance, bool) or not isinstance(tolerance, int | float) or not 0 <= tolerance <= 1:
        raise ShardsimError(f"tolerance is {tolerance!r}; give a share of the step time from 0 to 1.")
    meshes = meshes_to_try(devices, mesh, axes)
    names_no_axes = mesh is None and axes is None
    program = traced_for(fn, args, meshes[0], len(meshes) == 1, keep_constraints)

    @functools.cache
    def trace_on(other: Mesh) -> Program:
        if other == meshes[0] or (names_no_axes and not program.pins):
            return moved_to(program, other)
        return retraced(program, traced_for(fn, args, other, keep_constraints=keep_constraints))

    task = Task(
        program,
        chip,
        annotations.argument_pins(program, in_specs),
        annotations.result_pins(program, out_specs),
        annotations.donated_arguments(program, donate_argnums),
    )
    if names_no_axes and any(any(pin.dims) for pin in task.fixed.values()):
        raise ShardsimError(
            "Some layouts are fixed already, so the mesh needs their axis names. "
            'Pass them with devices=, as in axes=("data", "model"), or pass mesh=.'
        )
    contest = Contest(task, tolerance, clock)
    contest.run(meshes, progress or (lambda done, total: None))
    for placed in _finalists(contest):
        found = _confirmed(placed, contest, trace_on)
        if found.estimate.fits:
            return found
    return _smallest(contest, trace_on)


def _finalists(contest: Contest) -> list[Placed]:
    """Best first. Constraints cannot reach every value, so a candidate may fall behind once placed."""
    waiting, placed = ranked(contest.fitting, contest.tolerance), list[Placed]()
    for _ in range(min(_MOST_PLACED, len(waiting))):
        newest = place(waiting.pop(0), contest.clock)
        placed += [newest] * (newest.score.peak <= contest.task.chip.memory)
        if placed and (newest.score.is_near(newest.candidate.score) or contest.clock.is_up()):
            break
    return ranked(placed, contest.tolerance)


def _confirmed(placed: Placed, contest: Contest, trace_on: Callable[[Mesh], Program]) -> Found:
    """Builds the function, and predicts it afresh as a user would."""
    candidate, task = placed.candidate, contest.task
    mesh, program = candidate.mesh, trace_on(candidate.mesh)
    assert program.traced
    args = program.traced.args
    results = [pin and short_spec(x) for pin, x in zip(candidate.out_pins, candidate.plan.results)]
    constraints = needed_constraints(placed, contest.clock)
    function = constrained(program, specs_by_site(constraints), results)
    in_specs = shaped_like(args, [short_spec(x) for x in candidate.plan.arguments.values()])
    plan = predict(function, *args, mesh=mesh, in_specs=in_specs)
    score = Score.of(plan, task)
    return Found(
        dict(mesh.shape),
        in_specs,
        function,
        plan,
        Estimate(plan, task.chip),
        score.traffic,
        tuple(constraints),
        runners_up(contest, candidate),
        not contest.clock.cut_short,
    )


def _smallest(contest: Contest, trace_on: Callable[[Mesh], Program]) -> Found:
    """The last resort. Unless it fits, this raises."""
    if not (tried := contest.frugal or contest.fitting):
        reasons = "; ".join(f"on {mesh}, {reason}" for mesh, reason in list(contest.failures.items())[:3])
        raise ShardingError(f"No mesh works: {reasons}. Change the fixed layouts or the number of devices.")
    smallest = min(tried, key=lambda candidate: candidate.score.peak)
    found = _confirmed(place(smallest, contest.clock), contest, trace_on)
    if found.estimate.fits:
        return found
    least, so_far = found.estimate.peak_memory, "" if found.is_complete else " in the time"
    raise NothingFits(
        f"Nothing fits in {format_bytes(contest.task.chip.memory)} per device. The least that the "
        f"search found{so_far} is {format_bytes(least)} ({least:,} bytes), on mesh {smallest.mesh}. "
        "Raise the memory limit, use more devices, donate arguments, or rematerialise activations.",
        least,
    )
