"""The best that lost, and why."""

from typing import NamedTuple

from shardsim.explore.search.candidates import Candidate, ranked
from shardsim.explore.search.contest import Contest
from shardsim.words import format_bytes


class RunnerUp(NamedTuple):
    """The figures are those of its layouts as solved, and are None where there was no solution."""

    mesh: dict[str, int]
    reason: str
    seconds: float | None = None
    traffic: int | None = None
    peak_memory: int | None = None


def runners_up(contest: Contest, winner: Candidate) -> tuple[RunnerUp, ...]:
    """The fastest of all, if it lost, and the best on each other mesh."""
    fastest = min(contest.fitting, key=lambda candidate: candidate.score.seconds, default=None)
    shown, seen = [], {winner.mesh}
    by_peak = sorted(contest.too_large, key=lambda candidate: candidate.score.peak)
    for candidate in (*ranked(contest.fitting, contest.tolerance), *by_peak):
        if candidate.mesh not in seen or (candidate is fastest and not winner.score.is_near(candidate.score)):
            shown.append(RunnerUp(dict(candidate.mesh.shape), _why(candidate, winner), *candidate.score))
            seen.add(candidate.mesh)
    return *shown, *(
        RunnerUp(dict(mesh.shape), why) for mesh, why in contest.failures.items() if mesh not in seen
    )


def _why(loser: Candidate, winner: Candidate) -> str:
    seconds, traffic, peak = loser.score
    limit, slower = loser.task.chip.memory, seconds / (winner.score.seconds or 1) - 1
    if peak > limit:
        return f"needs {format_bytes(peak)} per device, over {format_bytes(limit)}"
    if loser.score.is_near(winner.score):
        return (
            "no better"
            if winner.score.is_near(loser.score)
            else "constraints cannot bring XLA to its layouts"
        )
    if traffic <= winner.score.traffic:
        return f"{slower:.1%} slower"
    sends = f"sends {format_bytes(traffic - winner.score.traffic)} more"
    return f"{slower:.1%} slower, and {sends}" if slower > 0 else f"only {-slower:.1%} faster, and {sends}"
