"""`suggest`: for a program that has its layouts, the few constraints that save the most traffic."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardsim.cost.chip_files import ChipLike, limited_chip
from shardsim.errors import ShardsimError
from shardsim.explore.search.asking import meshes_to_try, traced_for
from shardsim.explore.search.candidates import Score
from shardsim.explore.search.constraints import Constraint, specs_by_site
from shardsim.explore.search.contest import Contest
from shardsim.explore.search.groups import tensors_of
from shardsim.explore.search.placing import Trials, corrections, operand_constraints
from shardsim.explore.search.prices import traffic_of
from shardsim.explore.search.task import Clock, Task, replaced_arguments
from shardsim.garbage import collecting_rarely
from shardsim.layout.mesh import MeshLike
from shardsim.layout.tensor import Tensor
from shardsim.planning.like_xla import plan_like_xla
from shardsim.planning.plan import FORMAT_VERSION, Plan
from shardsim.planning.predict import predict
from shardsim.planning.resharding.routes import route
from shardsim.program import annotations
from shardsim.program.constraining import constrained
from shardsim.program.graph import Pin, Value
from shardsim.shown import Shown
from shardsim.words import format_bytes

_LEAST_SAVING = 0.01
"""Of the traffic at the start."""
_TIME_MARGIN = 1.01
_MOST_PER_GROUP, _MOST_RETRIED = 2, 24
_MOST_NODES_TRIED = 300_000
"""Trying a constraint plans the whole program, so a large one tries only those near the most traffic."""


class Suggestion(NamedTuple):
    """Savings are the difference between two predictions: with the earlier suggestions, and with this too."""

    constraint: Constraint
    saved_bytes: int
    saved_seconds: float

    def to_dict(self) -> dict[str, Any]:
        return self.constraint.to_dict() | {
            "saved_bytes": self.saved_bytes,
            "saved_seconds": self.saved_seconds,
        }

    def __str__(self) -> str:
        return f"{self.constraint} saves {format_bytes(self.saved_bytes)}"


@dataclass(frozen=True, repr=False)
class Suggestions(Sequence[Suggestion], Shown):
    """In the order to apply them. Traffic counts a reduce-scatter as an all-reduce."""

    suggestions: tuple[Suggestion, ...]
    fn: Callable[..., Any]
    """The function with all of them."""
    plan: Plan
    """The prediction for `fn`."""
    traffic_before: int
    traffic: int
    is_complete: bool

    def __len__(self) -> int:
        return len(self.suggestions)

    def __getitem__(self, index: Any) -> Any:
        return self.suggestions[index]

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT_VERSION,
            "name": self.plan.program.name,
            "mesh": dict(self.plan.mesh.shape),
            "suggestions": [suggestion.to_dict() for suggestion in self],
            "traffic_before": self.traffic_before,
            "traffic": self.traffic,
            "is_complete": self.is_complete,
        }

    def __repr__(self) -> str:
        change = f"{format_bytes(self.traffic_before)} to {format_bytes(self.traffic)} per device"
        return "\n".join([f"<{len(self)} suggestions take the traffic from {change}>", *map(str, self)])


@collecting_rarely()
def suggest(
    fn: Callable[..., Any],
    *args: Any,
    mesh: MeshLike,
    chip: ChipLike,
    in_specs: Any = None,
    out_specs: Any = None,
    donate_argnums: int | Sequence[int] = (),
    memory_limit: float | str | None = None,
    most: int = 5,
    time_limit: float | None = None,
) -> Suggestions:
    """At `most` so many constraints to add to `fn`, each the one that cuts its traffic most.

    None changes an argument's layout, slows the step by over 1%, or stops it fitting.
    The other arguments are those of `predict` and `search`.
    """
    clock, chip = Clock(time_limit), limited_chip(chip, memory_limit)
    if isinstance(most, bool) or not isinstance(most, int) or most < 1:
        raise ShardsimError(f"most is {most!r}; give a whole number of 1 or more.")
    (mesh,) = meshes_to_try(None, mesh, None)
    program = traced_for(fn, args, mesh)
    plan = predict(program, mesh=mesh, in_specs=in_specs, out_specs=out_specs, donate_argnums=donate_argnums)
    in_pins = [Pin(x.layout) for x in plan.arguments.values()]
    chip = chip.replace(memory=max(chip.memory, plan.memory.peak))
    given = annotations.argument_pins(program, in_specs), annotations.result_pins(program, out_specs)
    out_pins = [own or Pin(x.layout) for own, x in zip(given[1], _natural_results(plan))]
    task = Task(program, chip, in_pins, out_pins, plan.donated)
    if reason := task.unevenness(mesh):
        raise ShardsimError(f"jit refuses this program: {reason}. Change that layout first.")
    trials = Trials(task, mesh, *given)

    start = before = Score.of(plan, task)
    suggestions, function = list[Suggestion](), fn
    for constraint in _greedy(_pool(task, plan, clock), plan, trials, clock):
        chosen = [*(suggestion.constraint for suggestion in suggestions), constraint]
        tried = constrained(program, specs_by_site(chosen), [None] * len(plan.results))
        confirmed = plan_like_xla(traced_for(tried, args, mesh), mesh, *given)
        after = Score.of(confirmed, task)
        if after.traffic >= before.traffic:
            break
        suggestions.append(
            Suggestion(constraint, before.traffic - after.traffic, before.seconds - after.seconds)
        )
        function, plan, before = tried, confirmed, after
        if len(suggestions) == most:
            break
    return Suggestions(tuple(suggestions), function, plan, start.traffic, before.traffic, not clock.cut_short)


def _natural_results(plan: Plan) -> list[Tensor]:
    """Each result as laid out like the argument that it could replace, if there is one."""
    replaced = replaced_arguments(plan.program, [True] * len(plan.arguments))
    return [plan.tensor(replaced.get(value, value)) for value in plan.program.body.results]


def _pool(task: Task, plan: Plan, clock: Clock) -> list[Constraint]:
    """Constraints that lead from `plan` towards the fastest layouts, and towards those that send least."""
    contest = Contest(task, 1, clock)
    contest.run([plan.mesh], lambda done, total: None)
    pool: list[Constraint] = []
    for candidate in contest.fitting:
        pool += corrections(candidate, plan, _MOST_PER_GROUP) + operand_constraints(
            candidate, candidate.rereads
        )
    pool, most = list(dict.fromkeys(pool)), max(_MOST_NODES_TRIED // (len(plan.steps) or 1), _MOST_RETRIED)
    if len(pool) > most:
        pool = _by_traffic_nearby(pool, task, plan)[:most]
    # On a tie the first wins, and a result in the forward pass is the easiest to write by hand.
    return sorted(pool, key=lambda c: (c.direction == "backward", c.operand is not None))


def _by_traffic_nearby(pool: Sequence[Constraint], task: Task, plan: Plan) -> list[Constraint]:
    """Most first. An operand's constraint mostly changes its own op, and a result's its whole group."""
    program, groups = task.program, task.groups

    def group(value: Value) -> int | None:
        return None if (view := groups.view_of[value]) is None else groups.views[view].choice

    by_node, by_group = Counter[int](), Counter[int | None]()
    for transfer in plan.traffic.transfers:
        sent = round(transfer.message.bytes_sent) * plan.traffic.counts[transfer.scope]
        by_node[transfer.node] += sent
        by_group.update(dict.fromkeys(map(group, tensors_of(program.nodes[transfer.node])), sent))

    def nearby(constraint: Constraint) -> int:
        if constraint.operand is None:
            return by_group[group(constraint.sites[0].value(program))]
        return sum(by_node[site.node] for site in constraint.sites)

    return sorted(pool, key=nearby, reverse=True)


def _greedy(pool: list[Constraint], plan: Plan, trials: Trials, clock: Clock) -> Iterator[Constraint]:
    task, chosen = trials.task, list[Constraint]()
    start, natural = Score.of(plan, task), _natural_results(plan)

    def traffic_with(constraint: Constraint) -> float:
        tried = trials.plan([*chosen, constraint])
        # A result left in some other layout only moves traffic into the next step.
        owed = (
            min(_bytes_to(x, old), _bytes_to(x, own))
            for x, old, own in zip(tried.results, plan.results, natural)
        )
        return traffic_of(tried) + sum(owed)

    def is_harmless(constraint: Constraint) -> bool:
        score = Score.of(trials.plan([*chosen, constraint]), task)
        return score.seconds <= start.seconds * _TIME_MARGIN and score.peak <= task.chip.memory

    current: float = start.traffic
    while traffic := {c: traffic_with(c) for index, c in enumerate(pool) if not (index and clock.is_up())}:
        pool = sorted(traffic, key=traffic.__getitem__)
        is_worthwhile = [current - traffic[c] > _LEAST_SAVING * start.traffic for c in pool]
        if (best := next(filter(is_harmless, itertools.compress(pool, is_worthwhile)), None)) is None:
            return
        yield best
        chosen.append(best)
        others = [c for c in pool[pool.index(best) :] if set(c.sites).isdisjoint(best.sites)]
        current, pool = traffic[best], others[:_MOST_RETRIED]


def _bytes_to(source: Tensor, target: Tensor) -> float:
    assert source.mesh
    hops = route(source.shape, source.layout, target.layout, source.mesh.spanning_axes)
    return sum(send.bytes_sent(source.dtype.itemsize) for hop in hops for send in hop.sends())
