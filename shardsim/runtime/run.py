"""`run` and `blocks`: a step or a plan, jitted under `shard_map` on the mesh's devices."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from shardsim.errors import ShapeError, ShardsimError, unknown
from shardsim.layout.axes import effective
from shardsim.layout.dtypes import is_key
from shardsim.layout.tensor import Tensor
from shardsim.planning.infer import OpStep
from shardsim.planning.plan import Plan, PlanStep
from shardsim.planning.resharding.routes import route
from shardsim.planning.step import Step
from shardsim.private import nothing_cached
from shardsim.program.arguments import Static, is_array, is_number
from shardsim.program.graph import Value
from shardsim.runtime import arrays
from shardsim.runtime.devices import Placement, devices_for, on_mesh
from shardsim.runtime.executor import Executor, Tap
from shardsim.runtime.room import require_memory

STAGES = ("given", "inputs", "outputs", "results")
_MOST_KEPT = 32
"""An executable holds megabytes, so a long sweep must not keep them all."""
_RUNNERS: "weakref.WeakKeyDictionary[Plan, Runner]" = weakref.WeakKeyDictionary()


class Runner:
    """A plan as one function of padded global arrays."""

    def __init__(self, plan: Plan, placement: Placement, tap: Tap | None = None) -> None:
        self.plan, self.placement, self.tap = weakref.proxy(plan), placement, tap
        if placement.is_cpu:
            require_memory(plan.memory.peak, len(placement.mesh.local_devices))
        self.x64, traced = plan.program.x64, plan.program.traced
        self.planned = list(filter(is_array, jax.tree.leaves(traced.args))) if traced else []
        self.feeds = [arrays.at_edge(plan.tensor(value)) for value in plan.program.body.parameters]
        self.results = list(map(arrays.at_edge, plan.results))
        self.shardings = [NamedSharding(placement.mesh, feed.spec) for feed in self.feeds]
        self.function: Callable[..., Any] = jax.shard_map(
            self.on_blocks,
            mesh=placement.mesh,
            in_specs=tuple(feed.spec for feed in self.feeds),
            out_specs=[result.spec for result in self.results],
            check_vma=False,
        )
        self.jitted = jax.jit(self.function)

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        with jax.enable_x64(self.x64), on_mesh(self.placement.mesh), nothing_cached():
            yield

    def checked(self, values: Sequence[Any]) -> list[Any]:
        """The arrays among `values`, once they are known to be what was planned for."""
        is_traced = self.plan.graph is None
        leaves = list(filter(is_array, jax.tree.leaves(tuple(values)))) if is_traced else values
        if len(leaves) != len(self.feeds):
            raise ShapeError(
                f"This takes {len(self.feeds)} arrays, not {len(leaves)}. Pass one for each input, in order."
            )
        for argument, leaf, planned in zip(self.plan.program.arguments, leaves, self.planned):
            if isinstance(planned, Static) and is_number(leaf) and leaf != planned.value:
                raise ShardsimError(
                    f"{argument.path} was planned as a static {planned.value}. Predict again for {leaf}."
                )
        with jax.enable_x64(self.x64):
            return [
                arrays.require_fit(argument.path, leaf, feed, like_jit=is_traced)
                for argument, leaf, feed in zip(self.plan.program.arguments, leaves, self.feeds)
            ]

    def place(self, values: Sequence[Any]) -> list[jax.Array]:
        with jax.enable_x64(self.x64):
            return list(map(arrays.placed, self.checked(values), self.feeds, self.shardings))

    def padded_results(self, values: Sequence[Any]) -> list[jax.Array]:
        placed = self.place(values)
        with self.context():
            results = self.jitted(*placed)
        # CPU collectives deadlock when many runs are queued.
        return jax.block_until_ready(results) if self.placement.is_cpu else results

    def __call__(self, values: Sequence[Any]) -> list[jax.Array]:
        results = self.padded_results(values)
        if all(array.shape == tensor.shape for array, tensor in zip(results, self.results)):
            return results
        with self.context():
            return [
                jax.block_until_ready(arrays.trimmed(*pair, self.placement.mesh))
                for pair in zip(results, self.results)
            ]

    def on_blocks(self, *blocks: jax.Array) -> list[jax.Array]:
        executor = Executor(self.plan, self.tap)

        def moved(block: Any, source: Tensor, target: Tensor) -> Any:
            hops = route(
                source.shape, effective(source.layout), effective(target.layout), self.plan.mesh.spanning_axes
            )
            return functools.reduce(lambda x, hop: executor.mover.perform(hop, x), hops, block)

        def arrived(block: Any, feed: Tensor, value: Value) -> Any:
            if not block.size:  # XLA fails on a shard_map that reads nothing but empty arrays
                block = jnp.zeros(block.shape, block.dtype)
            block = jax.random.wrap_key_data(block, dtype=feed.dtype) if is_key(feed.dtype) else block
            return moved(block, feed, self.plan.tensor(value))

        arguments = map(arrived, blocks, self.feeds, self.plan.program.body.parameters)
        return list(map(moved, executor(*arguments), self.plan.results, self.results))


def run(step_or_plan: OpStep | Plan, *arrays: Any) -> Any:
    """Runs the local work and the collectives that were planned, on the mesh's devices.

    Takes global arrays. Returns a tuple of `jax.Array`s for a step or a graph, and the function's
    own pytree for a traced plan.
    """
    plan = plan_of(step_or_plan)
    runner = _RUNNERS.get(plan)
    if runner is None:
        if len(_RUNNERS) >= _MOST_KEPT:
            _RUNNERS.clear()
        runner = _RUNNERS[plan] = Runner(plan, devices_for(plan.mesh))
    return plan.out_tree.unflatten(runner(arrays))


def plan_of(step_or_plan: Any) -> Plan:
    if isinstance(step_or_plan, OpStep):
        return step_or_plan.plan
    if not isinstance(step_or_plan, Plan):
        hint = "Pass its .plan, or see its values with ss.blocks." if isinstance(step_or_plan, Step) else ""
        raise ShardsimError(
            f"Expected what infer or predict returns, not a {type(step_or_plan).__name__}. {hint}".strip()
        )
    return step_or_plan


def blocks(
    step: Step, *arrays: Any, stage: str = "outputs", trip: int = -1
) -> tuple[dict[int, np.ndarray], ...]:
    """For each of a step's tensors at one `stage`, the block on each device, by process id.

    The default stage shows partial results before their psum. Blocks keep their padding; see
    `Tensor.index_ranges`. For a step of a plan, pass the whole plan's arguments; if the step is in
    a loop, `trip` says which pass to show.
    """
    if stage not in STAGES:
        raise ShardsimError(unknown("stage", stage, STAGES))
    places = _places(step, stage)
    seen = tapped(step.plan, arrays, {(node, at) for node, at, _ in places})
    ids, found = step.plan.mesh.process_ids, []
    for node, at, position in places:
        passes = seen.get((node, at), {})
        trips = min(map(len, passes.values()), default=0)
        if not -trips <= trip < trips:
            raise ShardsimError(
                f"With these arguments {step.op} runs {trips} times, so it has no trip {trip}."
            )
        found.append({ids[device]: passes[device][trip][position] for device in sorted(passes)})
    return tuple(found)


def _places(step: Step, stage: str) -> list[tuple[int, str, int]]:
    """The node, stage and position at which each of the step's tensors can be seen."""
    count = len(getattr(step, stage))
    if isinstance(step, PlanStep):
        return [(step.index, stage, position) for position in range(count)]
    assert isinstance(step, OpStep)
    nodes, body = step.plan.program.nodes, step.plan.program.body
    if stage == "outputs":
        return [(maker.index, stage, position) for maker, position in map(step.producer, range(count))]
    values, side = (body.results, "outputs") if stage == "results" else (body.parameters, "inputs")
    return [
        next(
            (i, stage, getattr(node, side).index(value))
            for i, node in enumerate(nodes)
            if value in getattr(node, side)
        )
        for value in values
    ]


def tapped(
    plan: Plan, values: Sequence[Any], wanted: set[tuple[int, str]]
) -> dict[tuple[int, str], dict[int, list[Any]]]:
    """Runs a plan. For each wanted (node, stage), gives each device's blocks at each pass."""
    seen: dict[tuple[int, str], dict[int, list[Any]]] = {}

    def record(place: tuple[int, str], position: Any, found: Sequence[Any]) -> None:
        seen.setdefault(place, {}).setdefault(int(position), []).append(jax.tree.map(np.array, found))

    def tap(node: int, stage: str, found: Sequence[Any], position: Any) -> None:
        if (node, stage) in wanted:
            plain = jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x.dtype) else x, list(found))
            jax.debug.callback(functools.partial(record, (node, stage)), position, plain)

    Runner(plan, devices_for(plan.mesh), tap).padded_results(values)
    jax.effects_barrier()
    return seen
