import json
from pathlib import Path

import pytest

MLP = f"{Path(__file__).parents[1]}/examples/mlp.py:train"
CHIPS = ("--devices", 4, "--chip", "h200")
SIZES = ("--batch", 8, "--sequence", 512)


def test_a_config_as_json_and_csv(cli, tmp_path):
    config, table = tmp_path / "config.json", tmp_path / "meshes.csv"
    config.write_text(json.dumps({"model_type": "gpt2", "n_layer": 2, "n_embd": 256, "n_head": 4}))
    status, out, _ = cli("sweep", config, *CHIPS, *SIZES, "--axes", "fsdp,tensor", "--json", "--csv", table)
    rows = json.loads(out)["rows"]
    assert (status, sorted(row["mesh"]["tensor"] for row in rows)) == (0, [1, 2, 4])
    assert table.read_text().splitlines()[1].startswith("{fsdp},{tensor},".format(**rows[0]["mesh"]))


def test_a_users_program_with_the_best_mesh_in_detail(cli):
    status, out, _ = cli("sweep", MLP, *CHIPS, "--diff")
    assert status == 0
    assert all(
        part in out for part in ("3 of 3 meshes work", "Best: data=", "Peak memory", "mlp.py:", " -> ")
    )


def test_when_nothing_fits(cli):
    status, out, _ = cli("sweep", "llama3-405b", *CHIPS, *SIZES, "--decode")
    assert status == 1
    assert all(part in out for part in ("0 of 3 meshes work", "over 141 GB", "Nearest to fitting"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("gpt2", *CHIPS), "--batch 1024"),
        (("gpt2", *CHIPS, *SIZES, "--decode", "--remat", "full"), "--remat does not apply"),
        ((MLP, *CHIPS, "--batch", 8), "--batch does not apply"),
        ((MLP.rpartition(":")[0], *CHIPS), "FILE.py:NAME"),
        ((MLP, "--devices", 4, "--chip", "h100"), "h100-sxm"),
        ((MLP, *CHIPS, "--slice-size", 0), "1 or more"),
        ((MLP, *CHIPS, "--axes", "data"), "model"),
        ((MLP, *CHIPS, "--csv", "/no/such/folder/meshes.csv"), "Cannot write"),
    ],
)
def test_bad_input(cli, words, message):
    status, out, err = cli("sweep", *words)
    assert (status, out) == (2, "")
    assert message in err
