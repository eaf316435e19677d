"""Times pictures beside the work whose result they show: python scripts/benchmark_pictures.py

The page is that of a 7B model's training step with its 32 layers unrolled. Times are of the CPU.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import shardsim as ss
from shardsim import models
from shardsim.views.show import html_of

STEPS = {
    "6 devices": (("48/y,32/x", "32,24"), {"x": 2, "y": 3}),
    "4,096 devices": (("4096/x,4096/y", "4096/x,8192/z"), {"x": 64, "y": 16, "z": 4}),
}


def seconds(work: Callable[..., object], *args: object) -> float:
    start = time.process_time()
    work(*args)
    return time.process_time() - start


def time_steps() -> None:
    for name, (inputs, mesh) in STEPS.items():
        start = time.process_time()
        step = ss.infer("matmul", *inputs, mesh=mesh, policy="xla")
        inferring = time.process_time() - start
        first, *later = (seconds(html_of, step) for _ in range(21))
        drawing = statistics.median(later)
        print(
            f"a step on {name}: {1e3 * first:.0f} ms at first, then {1e3 * drawing:.1f} ms, "
            f"{drawing / inferring:.2f} times its infer"
        )


def time_page(path: Path) -> None:
    start = time.process_time()
    work = models.train_step("llama2-7b", batch=64, sequence=2048, scan=False, remat="none")
    plan = work.predict({"fsdp": 64, "tensor": 4})
    predicting = time.process_time() - start
    first, again = (seconds(ss.save, plan, path) for _ in range(2))
    print(
        f"the page of {len(plan.steps):,} ops: {path.stat().st_size / 1e6:.2f} MB in {first:.2f} s, "
        f"{first / predicting:.2f} times its trace and predict; {again:.2f} s once its costs are known"
    )


if __name__ == "__main__":
    time_steps()
    with tempfile.TemporaryDirectory() as folder:
        time_page(Path(folder, "plan.html"))
