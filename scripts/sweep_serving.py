"""A sweep to copy: what one decoding step takes on 8 chips of each kind, at its best mesh.

sweep_serving.py [CONFIG.json or PRESET]
"""

import sys

import shardsim as ss
from shardsim import models

step = models.decode_step(sys.argv[1] if len(sys.argv) > 1 else "llama3-70b", batch=64, sequence=8192)
for chip in ss.CHIPS:
    found = ss.sweep(step.program, devices=8, axes=step.axes, chip=chip, **step.options)
    print(f"{chip:10}", found[0] if found else f"nothing works; the nearest {found.rejected[0].reason}")
