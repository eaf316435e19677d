"""The graph that planning reads: nodes, numbered values, and the loops and branches around them."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from shardsim.layout.mesh import Mesh
from shardsim.layout.tensor import Refs
from shardsim.program.source import Origin
from shardsim.rules.op import Op, Type

Value = int
Derived = TypeVar("Derived")


class Pin(NamedTuple):
    """A layout that the user asked for. Propagation may only add axes to its `open` dimensions."""

    dims: tuple[Refs, ...]
    open: frozenset[int] = frozenset()
    barred: frozenset[str] = frozenset()
    """Axes that it may not add."""


@dataclass(eq=False)
class Constant:
    """Known without the arguments: a literal, or `op` applied to other constants."""

    type: Type
    literal: Any = None
    op: Op | None = None
    operands: tuple["Constant", ...] = ()
    is_uniform: bool = False
    """Every element is the same, so any device can make any block of it."""


@dataclass(eq=False)
class Scope:
    """The whole program, a loop's body, or one branch of a `cond`."""

    parent: "Scope | None" = None
    trips: int | None = 1
    """How often a loop runs; None where that is known only at run time."""
    rivals: list["Scope"] | None = None
    """For a branch: all the branches of its `cond`."""

    @property
    def counted_trips(self) -> int:
        return 1 if self.trips is None else self.trips

    @property
    def most_runs(self) -> int:
        """If every branch around it is taken."""
        return self.counted_trips * (self.parent.most_runs if self.parent else 1)

    def outwards(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def hoisted(self, *homes: "Scope") -> "Scope":
        """Where XLA does work that is written here, if it reads only values made in `homes`."""
        scope = self
        while scope.parent is not None and scope.rivals is None and scope not in homes:
            scope = scope.parent
        return scope


@dataclass(eq=False, slots=True)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    origin: Origin
    scope: Scope
    manual: frozenset[str] = frozenset()
    """The axes that an enclosing `shard_map` has taken over."""
    regions: tuple["Region", ...] = ()


@dataclass(eq=False)
class Region:
    """A loop's condition or body, or a branch. It may also read values from outside."""

    parameters: tuple[Value, ...] = ()
    nodes: list[Node] = field(default_factory=list)
    results: tuple[Value, ...] = ()

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()


class Argument(NamedTuple):
    value: Value
    path: str
    pin: Pin | None
    """The layout that came with the argument, if any."""
    is_donated: bool = False


@dataclass(eq=False, repr=False)
class Program:
    """A function as XLA's propagation sees it: calls inlined, broadcasts explicit, dead code gone.

    Make one with `trace`, and pass it to `predict` for as many meshes as you like.
    """

    body: Region
    types: list[Type]
    slots: list[Value]
    """For each value, the one whose layout it shares. A loop's carry has one, inside and out."""
    constants: dict[Value, Constant]
    pins: dict[Value, Pin]
    twins: list[Value]
    """For each value, the first one that is computed in the same way. XLA keeps one of them."""
    homes: list[Scope]
    """For each value, the outermost scope in which it can be computed."""
    nodes: list[Node]
    """In program order, regions included."""
    post_order: list[int]
    """Indices into `nodes`, depth first from the results."""
    arguments: list[Argument] = field(default_factory=list)
    name: str = ""
    x64: bool = False
    traced: "Traced | None" = None
    _derived: dict[object, Any] = field(default_factory=dict)

    @staticmethod
    def derives(work_out: Callable[["Program"], Derived]) -> Callable[["Program"], Derived]:
        """Decorates a function of the program alone, so that it runs once for all meshes."""

        @functools.wraps(work_out)
        def once(program: "Program") -> Derived:
            if work_out not in program._derived:
                program._derived[work_out] = work_out(program)
            return program._derived[work_out]

        return once

    def __repr__(self) -> str:
        return f"<Program {self.name}: {len(self.arguments)} arguments, {len(self.nodes):,} ops>"


@dataclass(eq=False)
class Traced:
    """Where a traced program came from."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    """With arrays made abstract, so that a program keeps no device memory alive."""
    mesh: Mesh
    jaxpr: Any
    consts: list[Any]
    out_tree: Any
    out_pins: list[Pin | None]
    uses_shard_map: bool
    named_mesh: Any
    """The concrete JAX mesh that the function's own shardings name, if any."""
    argument_mesh: Any
    """The one that its arguments were on."""

    holds_its_mesh: bool
    """The jaxpr names the mesh that it was traced under, and compiles for no other devices."""

    @property
    def is_tied_to_mesh(self) -> bool:
        """It cannot be traced for one device and mean the same."""
        return self.uses_shard_map or self.named_mesh is not None
