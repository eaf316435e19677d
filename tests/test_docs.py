"""Runs the examples and commands of every page, and follows the links between pages."""

import inspect
import json
import re
import shlex
from pathlib import Path

import pytest

import shardsim as ss

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
CONFIG = {
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "num_hidden_layers": 2,
    "vocab_size": 4096,
}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if examples(page)])
def test_examples_run_and_print_what_they_say(name, tmp_path, monkeypatch, capsys, registries_restored):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "example.py").write_text(code := "\n".join(examples(PAGES[name])), encoding="utf-8")
    exec(compile(code, script, "exec"), {"__name__": "example"})
    printed = capsys.readouterr().out
    assert [claim for claim in re.findall(r"# prints: (.*)", code) if claim not in printed] == []


def commands():
    blocks = (
        re.findall(r"^```sh\n(.*?)^```", page.read_text("utf-8"), re.M | re.S) for page in PAGES.values()
    )
    return [
        line
        for own in blocks
        for block in own
        for line in re.findall(r"^shardsim (.*?)\s*(?:#.*)?$", block, re.M)
    ]


@pytest.mark.parametrize("command", commands())
def test_commands_succeed(command, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    words = shlex.split(command)
    if words[0] == "search":  # one mesh shows that the command works
        words += ["--time-limit", "0.001"]
    status, out, errors = cli(*words)
    assert (status, bool(out)) == (0, True), errors


def test_the_interface_page_has_every_name_and_parameter():
    page = PAGES["api.md"].read_text("utf-8")
    assert [name for name in ss.__all__ if not re.search(rf"`{name}\b", page)] == []
    for name, listed in re.findall(r"`([a-z_]+)\((.*?)\)`", page):
        assert listed.replace("*", "").split(", ") == list(inspect.signature(getattr(ss, name)).parameters), (
            name
        )


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", PAGES[name].read_text(encoding="utf-8"))
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []
