"""The command line, start-up included, beside the least that any JAX script takes."""

import subprocess
import sys
from pathlib import Path

from benchmarks.timing import Row, Rows, Work, contest, seconds


def _python(*words: str) -> Work:
    return lambda: subprocess.run([sys.executable, *words], check=True, capture_output=True)


def command_line(size: str) -> Rows:
    program, import_jax = f"{Path(__file__).with_name('programs.py')}:{size}", _python("-c", "import jax")
    choosing = ["--chip=tpu-v5p", f"--devices={8 if size == 'small' else 64}"]
    commands = {"explain": ["--mesh=data=16,model=4"], "sweep": choosing, "search": [*choosing, "--free"]}
    for name in ("--help", "check") if size == "small" else ():
        yield contest(f"`shardsim {name}`", _python("-m", "shardsim", name), "`import jax`", import_jax, 3)
    for name, words in commands.items():
        taken = seconds(_python("-m", "shardsim", name, program, *words))
        yield Row(f"`shardsim {name}`, the {size} program", taken, "`import jax`", seconds(import_jax))


PARTS = (command_line,)
