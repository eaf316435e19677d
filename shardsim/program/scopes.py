"""A program's loops and branches, and how often each runs."""

from collections import defaultdict
from collections.abc import Mapping

from shardsim.program.graph import Program, Scope


@Program.derives
def scopes_of(program: Program) -> list[Scope]:
    """Each after the one around it, and a `cond`'s branches in their order."""
    found: dict[Scope, None] = {}
    for inner in dict.fromkeys(node.scope for node in program.nodes):
        for scope in reversed(list(inner.outwards())):
            found.update(dict.fromkeys(scope.rivals or [scope]))
    return list(found)


def runs_of(program: Program, costs: Mapping[Scope, float]) -> dict[Scope, int]:
    """How often each scope runs, if a `cond` takes its costliest branch. `costs` are of one run."""
    scopes, totals = scopes_of(program), defaultdict(float, costs)
    for scope in reversed(scopes):
        rivals = scope.rivals or [scope]
        if scope.parent is not None and scope is rivals[0]:  # the last of them to be reached
            totals[scope.parent] += scope.counted_trips * max(totals[rival] for rival in rivals)
    runs: dict[Scope, int] = {}
    for scope in scopes:
        is_taken = not scope.rivals or scope is max(scope.rivals, key=totals.__getitem__)
        runs[scope] = is_taken * scope.counted_trips * (runs[scope.parent] if scope.parent else 1)
    return runs
