"""A sweep to copy: the best mesh for each remat policy and batch of one model, as CSV.

sweep_training.py [CONFIG.json or PRESET]
"""

import csv
import sys

import shardsim as ss
from shardsim import models

DEVICES, CHIP, SEQUENCE = 64, "h100-sxm", 8192

model = models.load(sys.argv[1] if len(sys.argv) > 1 else "llama3-8b")
table = csv.writer(sys.stdout)
table.writerow(["remat", "batch", "mesh", "tokens_per_second", "mfu", "peak_memory"])
for remat in ("dots+attention", "full"):
    for batch in (64, 512):
        step = models.train_step(model, batch=batch, sequence=SEQUENCE, remat=remat, sequence_parallel=True)
        found = ss.sweep(
            step.program,
            devices=DEVICES,
            axes=step.axes,
            chip=CHIP,
            where=lambda mesh: mesh["tensor"] <= 8,  # within one node
            **step.options,
        )
        if not found:
            table.writerow([remat, batch, "none fits"])
            continue
        mesh, _, best = found[0]
        table.writerow(
            [
                remat,
                batch,
                ss.Mesh(mesh),
                round(step.tokens / best.seconds),
                f"{best.mfu:.2f}",
                best.peak_memory,
            ]
        )
