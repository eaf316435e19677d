"""What a notebook, a terminal and a saved page cost, beside the prediction that they show."""

import contextlib
import io
import json
import tempfile
import time
from pathlib import Path

import shardsim as ss
from benchmarks.programs import PROGRAMS, plan_of
from benchmarks.timing import Row, Rows, seconds


def show(size: str) -> Rows:
    job, save = PROGRAMS[size](), ss.save
    start = time.perf_counter()
    plan = plan_of(job)
    predicting = time.perf_counter() - start
    ops = f"{len(plan.steps):,} ops"
    yield Row(f"A plan of {ops} in a notebook", seconds(plan._repr_html_), "Its `predict`", predicting)
    with contextlib.redirect_stdout(io.StringIO()):
        printing = seconds(lambda: ss.show(plan))
    yield Row("Then in a terminal", printing, "The same", predicting)
    with tempfile.TemporaryDirectory() as folder:
        saving = seconds(lambda: save(plan, Path(folder, "plan.html")))
        megabytes = Path(folder, "plan.html").stat().st_size / 1e6
    yield Row(f"Then as a page of {megabytes:.2f} MB", saving, "The same", predicting)
    yield Row("Then as JSON", seconds(lambda: json.dumps(plan.to_dict())), "The same", predicting)


PARTS = (show,)
