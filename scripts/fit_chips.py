"""Fits the chips' efficiencies to measured runs, and reports the error: fit_chips.py RUNS.json

Each run needs `step_seconds`. The leave-one-out error fits again without a run, and then predicts it.
"""

import dataclasses
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from estimate_runs import chip_for, plan_of, read_runs
from scipy.optimize import least_squares

from shardsim.cost.chips import TYPICAL_GPU, TYPICAL_TPU, Chip, Efficiency
from shardsim.cost.estimate import estimate
from shardsim.planning.plan import Plan

NOISE = 0.02
"""How far runs that look alike differ."""
LEEWAY = {"matmul": 0.3, "network": 0.6, "overlap": 0.1, "pipelining": 0.1, "memory": 0.15}
"""How far each fitted constant may be expected to stray from the typical one. The others stay typical."""


class Run(NamedTuple):
    name: str
    plan: Plan
    chip: Chip
    seconds: float

    def error(self, efficiency: Efficiency) -> float:
        return estimate(self.plan, self.chip.replace(efficiency=efficiency)).seconds / self.seconds - 1


def fit(chip: Chip, runs: Sequence[Run]) -> Efficiency:
    """Least squares on relative errors. A constant that the runs say nothing about stays typical."""
    typical = TYPICAL_TPU if chip.torus else TYPICAL_GPU
    start = np.log([getattr(typical, name) for name in LEEWAY])

    def efficiency(logs: np.ndarray) -> Efficiency:
        return dataclasses.replace(typical, **dict(zip(LEEWAY, np.exp(logs).tolist())))

    def misses(logs: np.ndarray) -> list[float]:
        return [*(run.error(efficiency(logs)) / NOISE for run in runs), *(logs - start) / [*LEEWAY.values()]]

    return efficiency(least_squares(misses, start, bounds=(-5, 0), diff_step=1e-3).x)


def main(path: str) -> None:
    runs = [Run(run["id"], plan_of(run), chip_for(run), run["step_seconds"]) for run in read_runs(path)]
    errors = {}
    for name in dict.fromkeys(run.chip.name for run in runs):
        own = [run for run in runs if run.chip.name == name]
        fitted = fit(own[0].chip, own)
        print(f"{name}:", ", ".join(f"{key}={getattr(fitted, key):.3g}" for key in LEEWAY))
        for run in own:
            others = [other for other in own if other is not run]
            errors[run.name] = run.error(fitted), run.error(fit(run.chip, others))
            print("  {:32} fitted {:+6.1%}   left out {:+6.1%}".format(run.name, *errors[run.name]))
    for label, column in zip(("fitted", "left out"), np.abs([*errors.values()]).T):
        print(f"{label}: mean error {column.mean():.1%}, worst {column.max():.1%}")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
