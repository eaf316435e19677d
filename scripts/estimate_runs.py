"""Estimates the step time of each training run in a file: estimate_runs.py RUNS.json

docs/cost.md describes the file. The last line printed is {run id: seconds}.
"""

import json
import sys
from typing import Any

from shardsim import models
from shardsim.cost.chip_files import chip_of
from shardsim.cost.chips import Chip
from shardsim.cost.estimate import estimate
from shardsim.errors import ShardsimError
from shardsim.files import read_object
from shardsim.planning.plan import Plan

# MaxText's names. Its "custom" keeps a list of tensors that no run states.
REMAT = {"minimal": "dots", "minimal_flash": "dots+attention", "custom": "full"}


def read_runs(path: str) -> list[dict[str, Any]]:
    runs = read_object(path, "a file of runs").get("runs")
    if not isinstance(runs, list):
        raise ShardsimError(f'{path} has no list of "runs". See docs/cost.md.')
    return [{key: value for key, value in run.items() if value is not None} for run in runs]


def plan_of(run: dict[str, Any]) -> Plan:
    sizes = run["model"]
    model = models.Transformer(
        name=sizes["name"],
        layers=sizes["layers"],
        width=sizes["d_model"],
        heads=sizes["heads"],
        kv_heads=sizes["kv_heads"],
        head_dim=sizes["head_dim"],
        hidden=sizes["d_ff"],
        vocab=sizes["vocab"],
        gated=sizes["gated_mlp"],
        tied=sizes["tied_embeddings"],
        parallel=sizes["parallel_attention_and_mlp"],
    )
    step = models.train_step(
        model,
        batch=run["global_batch_sequences"],
        sequence=run["sequence"],
        accumulation=run.get("grad_accumulation", 1),
        dtype=run.get("compute_dtype", "bf16"),
        remat=REMAT.get(run["remat"], run["remat"]),
        sequence_parallel=True,
        scan="unrolled" not in run.get("notes", ""),
    )
    return step.predict({"data": run.get("dp", 1), "fsdp": run.get("fsdp", 1), "tensor": run.get("tp", 1)})


def chip_for(run: dict[str, Any]) -> Chip:
    chip = chip_of(run["chip"])
    return chip.replace(domain=run["chips"] // run["slices"]) if chip.torus and "slices" in run else chip


def main(path: str) -> None:
    seconds = {}
    for run in read_runs(path):
        found = estimate(plan_of(run), chip_for(run))
        print(f"{run['id']}: {found}")
        seconds[run["id"]] = found.seconds
    print(json.dumps(seconds))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        main(sys.argv[1])
    except ShardsimError as error:
        sys.exit(str(error))
    except KeyError as error:
        sys.exit(f"A run has no {error}. See docs/cost.md.")
