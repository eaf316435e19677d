import json
import os
from pathlib import Path

import pytest
from scipy import optimize

from shardsim.cli import main

MLP = f"{Path(__file__).parents[1] / 'examples' / 'mlp.py'}:train"
CHIP = "--chip", "tpu-v5e"
CONFIG = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 8,
    "num_hidden_layers": 4,
    "vocab_size": 4096,
}
LOOKUP = """
import jax
from jax.sharding import PartitionSpec as P

def loss(weights, tokens):
    return ((weights["[red]table\\x1b"][tokens] @ weights["head"]) ** 2).mean()

shapes = {"[red]table\\x1b": (1024, 2048), "head": (2048, 4096)}
weights = {name: jax.ShapeDtypeStruct(shape, "f4") for name, shape in shapes.items()}
specs = [("table", P(None, "data")), ("head", P("data"))], P("data")
step = jax.grad(loss), (weights, jax.ShapeDtypeStruct((32, 256), "i4")), {"data": 4}, specs
"""


@pytest.fixture
def lookup(tmp_path):
    (path := tmp_path / "lookup.py").write_text(LOOKUP)
    return f"{path}:step"


def test_a_config_is_searched_from_no_annotations(cli, tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(CONFIG))
    status, out, _ = cli("search", path, "--devices", 2, *CHIP, "--batch", 16, "--sequence", 512, "--json")
    found = json.loads(out)
    assert (status, found["format"], found["is_complete"], found["estimate"]["fits"]) == (0, 1, True, True)
    assert found["in_specs"]["targets"] == [max(found["mesh"], key=found["mesh"].get)]


def test_text_has_the_code_and_the_runners_up_and_a_page_has_the_plan(cli, tmp_path):
    page = tmp_path / "found.html"
    status, out, _ = cli("search", MLP, "--devices", 4, *CHIP, "--free", "--html", page)
    assert status == 0
    assert all(part in out for part in ("mesh = {'data': ", "in_specs = [", "why it lost"))
    assert all(part in page.read_text() for part in ("in_specs = [", "mlp.py", "<svg"))


def test_the_programs_own_specs_stay_unless_freed(cli, lookup):
    kept, freed = (json.loads(cli("search", lookup, *CHIP, "--json", *more)[1]) for more in ([], ["--free"]))
    assert kept["in_specs"]["weights/head"] == ["data"]
    assert freed["in_specs"] != kept["in_specs"]


def test_suggestions_are_listed_by_line(cli, lookup):
    status, out, _ = cli("search", lookup, *CHIP, "--suggest")
    assert status == 0
    assert "traffic falls from" in out
    assert "lookup.py:6" in out


def test_users_text_stays_text(cli, lookup):
    out = cli("search", lookup, *CHIP)[1]
    assert "red" in out
    assert "\x1b" not in out


def test_a_time_limit_is_reported(cli, lookup):
    status, out, _ = cli(
        "search", lookup, "--devices", 16, "--axes", "data,more", *CHIP, "--time-limit", 1e-6
    )
    assert status == 0
    assert "best so far" in out


def test_nothing_fitting_is_a_failure_with_the_least_memory(cli, lookup):
    status, out, _ = cli("search", lookup, *CHIP, "--memory-limit", "1kB", "--json")
    assert status == 1
    assert cli("search", lookup, *CHIP, "--memory-limit", json.loads(out)["least_memory"])[0] == 0


@pytest.mark.parametrize(
    "words, message",
    [
        (["llama3-8b", "--batch", 8, "--sequence", 128], "names no mesh"),
        ([MLP, "--devices", 4, "--suggest"], "are for one"),
        ([MLP, "--axes", "a,b"], "--axes goes with --devices"),
    ],
)
def test_bad_input_names_its_fix(cli, words, message):
    status, _, err = cli("search", *words, *CHIP)
    assert status == 2
    assert message in err


def test_what_the_solver_prints_stays_out_of_the_json(lookup, capfd, monkeypatch):
    milp = optimize.milp
    monkeypatch.setattr(
        optimize, "milp", lambda *args, **options: os.write(1, b"HiGHS\n") and milp(*args, **options)
    )
    assert main(["search", lookup, *CHIP, "--mesh", "data=4", "--json"]) == 0
    out, errors = capfd.readouterr()
    assert json.loads(out)["mesh"] == {"data": 4} and "HiGHS" in errors
