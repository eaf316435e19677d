"""Runs the Python examples of every page, top to bottom, and follows the links between pages."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if examples(page)])
def test_examples_run_and_print_what_they_say(name, tmp_path, monkeypatch, capsys, registries_restored):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "example.py").write_text(code := "\n".join(examples(PAGES[name])), encoding="utf-8")
    exec(compile(code, script, "exec"), {"__name__": "example"})
    printed = capsys.readouterr().out
    assert [claim for claim in re.findall(r"# prints: (.*)", code) if claim not in printed] == []


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", PAGES[name].read_text(encoding="utf-8"))
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []
