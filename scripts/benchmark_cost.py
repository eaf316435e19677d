"""Times `plan.memory` and `estimate` beside `predict`, in CPU time, on a 7B model's train step."""

import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

from shardsim import estimate, models

MESHES = [(1, 64, 1), (2, 16, 2), (8, 8, 1), (1, 16, 4), (4, 4, 4), (2, 4, 8), (1, 32, 2), (4, 8, 2)]


def timed(work: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    gc.collect()
    start = time.process_time()
    return work(*args), time.process_time() - start


def main() -> None:
    for scan in (True, False):
        step = models.train_step("llama2-7b", batch=64, sequence=2048, scan=scan)
        program, tracing = timed(getattr, step, "program")
        times = []
        for shape in MESHES:
            plan, predicting = timed(step.predict, dict(zip(step.axes, shape)))
            _, costing = timed(lambda plan: (plan.memory.peak, estimate(plan, "tpu-v5p").seconds), plan)
            times.append((predicting, costing))
        (predicting, costing), *further = times
        print(
            f"{'scanned' if scan else 'unrolled'}, {len(program.nodes):,} ops: memory and estimate take "
            f"{costing / predicting:.2f}x predict on the first mesh ({costing / (tracing + predicting):.2f}x "
            f"with its tracing), {statistics.median(c / p for p, c in further):.2f}x on each further one"
        )


if __name__ == "__main__":
    main()
