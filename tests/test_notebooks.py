"""Runs every notebook in a new IPython shell. A kernel would add only sockets and seconds."""

import builtins
import json
import sys
from pathlib import Path
from unittest import mock

import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

from shardsim.rules.named import NAMED_OPS

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


@pytest.fixture
def run_cell(tmp_path, monkeypatch):
    """Runs one cell, and gives the MIME bundles that it displayed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setattr(sys, "path", [*sys.path])
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.kernel = None  # as a notebook's shell has
    shell.display_formatter.active_types = shell.display_formatter.format_types

    def run(source):
        with capture_output() as captured:
            shell.display_trap.hook = sys.displayhook  # so that the last line is captured too
            shell.run_cell(source, store_history=True).raise_error()
        # IPython prints the error of a `_repr_html_`, and carries on.
        assert "Traceback" not in captured.stdout + captured.stderr, captured.stdout + captured.stderr
        return [output.data for output in captured.outputs]

    with mock.patch.dict(NAMED_OPS):  # a notebook may register an op
        yield run
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()
    for name in ("__IPYTHON__", "display"):
        vars(builtins).pop(name, None)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_and_draws(path, run_cell):
    cells = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] for cell in cells), "Commit notebooks without outputs."
    shown = [bundle for cell in cells for bundle in run_cell("".join(cell["source"]))]
    assert any("text/html" in bundle for bundle in shown)


def test_show_draws_in_a_notebook_and_lists_the_source_of_a_cell(run_cell):
    run_cell("import numpy, shardsim as ss\ndef twice(x):\n    return x + x")
    (bundle,) = run_cell("ss.show(ss.predict(twice, numpy.ones(2, 'f'), mesh={'x': 2}));")
    assert "In[1]:3" in bundle["text/html"]
    assert "return x + x" in bundle["text/html"]


def test_a_picture_that_fails_to_draw_is_noticed(run_cell):
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        run_cell("class Broken:\n    def _repr_html_(self): 1 / 0\nBroken()")
