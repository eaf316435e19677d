"""Times every feature beside its peer or baseline, on a small job and a large one, and prints a table.

    python scripts/benchmark.py                  # everything, in about three minutes
    python scripts/benchmark.py predict search   # some parts
    python scripts/benchmark.py --size small

Each part runs in a new process, so a first answer is really the first. Imports are timed on neither
side, except on the command line. `infer` is also timed against Paddle if `paddlepaddle` is installed.
"""

import argparse
import multiprocessing
import os
import platform

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import jax
from benchmarks import commands, exploring, ops, plans, showing

PARTS = {
    part.__name__: part for module in (ops, plans, exploring, showing, commands) for part in module.PARTS
}
SIZES = ("small", "large")


def print_rows(name: str, size: str) -> None:
    for row in PARTS[name](size):
        print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--size", choices=SIZES)
    options = parser.parse_args()
    if not PARTS.keys() >= set(options.parts):
        parser.error(f"The parts are: {', '.join(PARTS)}.")
    print(f"JAX {jax.__version__}, Python {platform.python_version()}, {os.cpu_count()} cores\n")
    print("| What | Takes | Beside | Takes | Ratio |\n|---|---|---|---|---|", flush=True)
    for name in options.parts or PARTS:
        for size in [options.size] if options.size else SIZES:
            process = multiprocessing.get_context("spawn").Process(target=print_rows, args=(name, size))
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(f"{name} failed on the {size} job.")


if __name__ == "__main__":
    main()
