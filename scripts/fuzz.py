"""Compares random programs, meshes and layouts with XLA, and prints the agreement rates.

python scripts/fuzz.py --count 2000
python scripts/fuzz.py --corpus --count 200      # the test corpus under random layouts
python scripts/fuzz.py --first 17 --count 1 --details  # look at one seed
"""

import faulthandler
import os
import sys
import traceback
from collections import Counter
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import corpus
import jax
import random_programs
from absl import app, flags

import shardsim as ss

# Compiling takes most of the time, and the speed of the compiled code does not matter here.
QUICKLY = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", QUICKLY)

COUNT = flags.DEFINE_integer("count", 200, "How many programs.", lower_bound=1)
FIRST = flags.DEFINE_integer("first", 0, "The first seed.", lower_bound=0)
CORPUS = flags.DEFINE_bool("corpus", False, "Shuffle the corpus's layouts instead of generating programs.")
VALUES = flags.DEFINE_bool("values", True, "Also run each program, and compare its values.")
LENGTH = flags.DEFINE_integer("length", 4, "The most ops in a generated program.", lower_bound=1)
DETAILS = flags.DEFINE_bool("details", False, "Print each plan's steps and XLA's collectives.")
COMPARED = "compared with XLA"
AGREEMENTS = "every layout as XLA's", "traffic within 10%", "traffic within 2x"


def compare(seed: int) -> Counter[str]:
    faulthandler.dump_traceback_later(120, exit=True)  # a hang then counts as an abort, and shows where it is
    case = corpus.shuffled(seed) if CORPUS.value else random_programs.generate(seed, LENGTH.value)
    try:
        plan = ss.predict(case.fn, *case.args, mesh=case.mesh, in_specs=case.in_specs)
        report = ss.check(plan, compare_values=VALUES.value)
    except ss.CompileError as error:
        print(f"{seed} {case.name}: {error}")
        return Counter({"that XLA cannot compile": 1})
    except Exception:
        print(f"{seed} {case.name} crashed:\n{traceback.format_exc(limit=-3)}")
        return Counter(crashed=1)
    ours, theirs = (size + 1024 for size in report.bytes_compared)
    wrong = [d.cause for d in report.differences if d.what == "values"]
    agrees = report.layouts_match is not False, bool(report.traffic_matches), 0.5 <= ours / theirs <= 2
    found = {
        COMPARED: True,
        **dict(zip(AGREEMENTS, agrees)),
        "with a step flagged as unknown": bool(plan.unknown),
        "wrong values from the plan": any("the plan" in cause for cause in wrong),
        "wrong values from XLA": any("XLA" in cause for cause in wrong),
        "wrong values from XLA, unflagged": any("XLA" in cause for cause in wrong) and not plan.unknown,
    }
    if wrong or report.layouts_match is False or not report.traffic_matches:
        print(f"{seed} {case.name} on {plan.mesh}, {ours / theirs:.2f}x: {report.differences[0]}", flush=True)
    if DETAILS.value:
        print(
            *plan.steps,
            "XLA:",
            *(f"  {c.source} {c}" for c in report.xla.collectives),
            *report.differences,
            sep="\n",
        )
    return Counter({name: int(holds) for name, holds in found.items()})


def new_worker() -> ProcessPoolExecutor:
    """XLA aborts on a few programs, which must not end the run. Fresh workers also free its caches."""
    return ProcessPoolExecutor(1, initializer=read_flags, initargs=(sys.argv,), max_tasks_per_child=100)


def read_flags(argv: list[str]) -> None:
    flags.FLAGS(argv)


def main(_: list[str]) -> int:
    totals: Counter[str] = Counter(crashed=0)
    worker = new_worker()
    for seed in range(FIRST.value, FIRST.value + COUNT.value):
        try:
            totals.update(worker.submit(compare, seed).result())
        except BrokenProcessPool:
            print(f"{seed} aborted the process", flush=True)
            totals["that abort the process"] += 1
            worker = new_worker()
    worker.shutdown()
    print(f"JAX {jax.__version__}, {COUNT.value} programs:")
    for name, count in totals.items():
        share = f" ({count / totals[COMPARED]:.1%})" if name in AGREEMENTS else ""
        print(f"  {name}: {count}{share}")
    return int(totals["crashed"] + totals["wrong values from the plan"] > 0)


if __name__ == "__main__":
    app.run(main)
