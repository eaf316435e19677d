import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

import shardsim as ss

ROOT = Path(__file__).parents[1]
EXAMPLE = f"{ROOT}/examples/mlp.py:train"


def test_the_built_in_cases_show_both_sides(cli):
    status, out, _ = cli("check")
    assert status == 0
    assert "22 of 22 ok on 6" in out
    assert any("all-reduce(x) 4.22 kB" in row and "all-gather(x) 1.41 kB" in row for row in out.splitlines())
    assert out.count("refused") == 2


def test_one_op_as_typed(cli):
    status, out, _ = cli(
        "check", "sum", "8/data,6/model", "--mesh", "data=4, model=2", "axis=[1]", "keepdim=true", "--json"
    )
    (row,) = json.loads(out)["rows"]
    assert (status, row["predicted"]["layouts"], row["xla"]["layouts"]) == (
        0,
        ["f32[8/data,1]"],
        ["f32[8/data,1]"],
    )


def test_every_layout_over_several_meshes(cli):
    status, out, _ = cli("check", "relu", "4,6", "--all-layouts", "--mesh", "2x3", "--mesh", "2", "--json")
    assert (status, len(json.loads(out)["rows"])) == (0, 7 + 3)


def test_a_failed_check_exits_with_one(cli, registries_restored):
    ss.register_op("i->", name="wrong")(lambda x: x.max())
    status, out, _ = cli("check", "wrong", "6/x")
    assert (status, "WRONG" in out) == (1, True)


def test_explain(cli):
    status, out, _ = cli("explain", EXAMPLE, "--mesh", "data=64,model=4")
    assert status == 0
    assert len(out.splitlines()) < 40
    assert out.index("mlp.py:16") < out.index("mlp.py:18")
    status, out, _ = cli("explain", EXAMPLE, "--mesh", "data=2,model=2", "--check", "--json")
    printed = json.loads(out)
    assert (status, printed["check"]["ok"], printed["results"]["0/0/up"]) == (
        0,
        True,
        "f32[256/data,1024/model]",
    )


def test_users_text_and_prints_stay_text(cli, tmp_path):
    (file := tmp_path / "odd.py").write_text(
        "import jax, numpy\nprint('noise')\n"
        "case = (lambda x: {'[red]\\x1b[2J': x}), (numpy.ones(4),), {'x': 2}, jax.P('x')\n"
    )
    status, out, err = cli("explain", f"{file}:case")
    assert (status, "noise" in out, "noise" in err) == (0, False, True)
    assert r"[red]\x1b[2J" in out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("check matmull 2,2 2,2", "Did you mean 'matmul'"),
        ("check matmul 2,2 2,2 transx=true", "Did you mean 'trans_x'"),
        ("check matmul 2/z,2 2,2", "Unknown mesh axis 'z'"),
        ("check matmul 2/x,2/x 2,2", "used twice"),
        ("check matmul 2,2/x 2/y,2", "policy='xla'"),
        ("check matmul 2,3 2,3", "contracted sizes"),
        ("check relu 2x2", "Cannot read '2x2'"),
        ("check --mesh 2by3", "Cannot read '2by3'"),
        ("check --mesh 6", "two mesh axes"),
        ("check relu 4 --mesh 4096", "4,096 devices"),
        ("check concat 2,2,2,2 2,2,2,2 2,2,2,2 --all-layouts --mesh 2x2x2", "the limit is"),
        ("check --all-layouts", "Name an op"),
        ("explain nowhere.py:f", "no file nowhere.py"),
        ("explain mlp", "FILE.py:NAME"),
        (f"explain {EXAMPLE}", "names no mesh"),
        (f"explain {EXAMPLE}n --mesh 2x2", "Did you mean 'train'"),
        (f"explain {EXAMPLE[:-5]}loss --mesh 2x2", "takes arguments"),
        (f"explain {EXAMPLE} --mesh data=2,modle=2", "Did you mean 'modle'"),
        (f"explain {EXAMPLE} --mesh 2x2", "Name each, as in data=2,model=2"),
        (f"explain {EXAMPLE} --mesh x=2", "mlp.py:17 raised"),
        (f"explain {EXAMPLE} --html nowhere/page.html", "Its folder does not exist"),
        ("explain gpt2 --batch 8 --sequence 8", "names no mesh"),
    ],
)
def test_bad_input_exits_with_two_and_no_traceback(cli, words, message):
    status, out, err = cli(*words.split())
    assert (status, out) == (2, "")
    assert message in err
    assert "Traceback" not in err


def test_explain_shows_a_check_that_fails(cli, monkeypatch):
    def failing(plan):
        report = check(plan, compare_values=False)
        report.values_match = False
        return report

    check, words = ss.check, ("explain", EXAMPLE, "--mesh", "data=1,model=1", "--check")
    monkeypatch.setattr(ss, "check", failing)
    (status, text, _), (_, saved, _) = cli(*words), cli(*words, "--json")
    assert (status, "values DIFFER" in text, json.loads(saved)["check"]["ok"]) == (1, True, False)


def test_explain_takes_a_model(cli):
    status, out, _ = cli(
        "explain", "gpt2", "--mesh", "2x4", "--batch", 8, "--sequence", 16, "--decode", "--json"
    )
    assert (status, json.loads(out)["mesh"]) == (0, {"data": 2, "tensor": 4})


def test_a_script_imports_from_its_project_and_sees_no_flags_of_ours(cli, tmp_path, monkeypatch):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "its_own_sizes.py").write_text("ROWS = 6")
    (tmp_path / "scripts/train.py").write_text(
        "import argparse, jax, numpy, sys, its_own_sizes\nargparse.ArgumentParser().parse_args()\n"
        "case = abs, [numpy.ones(its_own_sizes.ROWS)], jax.P('x')\ndef stop(): sys.exit(0)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(filter(None, sys.path)))
    monkeypatch.setattr(sys, "argv", ["shardsim", "explain", "--mesh", "2"])
    assert "f32[6/x]" in cli("explain", "scripts/train.py:case", "--mesh", "2")[1]
    status, _, err = cli("explain", "scripts/train.py:stop", "--mesh", "2")
    assert (status, "train.py:4 raised SystemExit" in err) == (2, True)


def test_an_interrupt_that_python_drops_still_ends_the_command(cli, tmp_path):
    (file := tmp_path / "slow.py").write_text(
        "import time\nclass Dropped:\n    def __del__(self): raise KeyboardInterrupt\n"
        "Dropped()\nfor _ in range(500): time.sleep(0.01)\n"
    )
    assert cli("explain", f"{file}:case") == (130, "", "")


def test_help_has_examples_and_imports_no_jax():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "shardsim", "check", "--help"],
        capture_output=True,
        text=True,
    )
    assert "shardsim check matmul" in done.stdout
    assert "shardsim.cli" in done.stderr
    assert " jax" not in done.stderr


def test_the_sweep_script_writes_every_mesh_and_layout(tmp_path):
    script, out = ROOT / "scripts/sweep_op.py", tmp_path / "rows.csv"
    subprocess.run(
        [sys.executable, script, "--op=sum", "--inputs=12", "--devices=4", f"--out={out}"], check=True
    )
    rows = list(csv.DictReader(out.read_text().splitlines()))
    assert len(rows) == 3 * 3
    assert {row["values_match"] for row in rows} == {"True"}
