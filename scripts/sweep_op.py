"""Checks every layout of one op on every mesh shape of N devices, and writes one CSV row for each.

python scripts/sweep_op.py --op=matmul --inputs="24,48 48,72" --devices=8 --out=matmul.csv
python scripts/sweep_op.py --op=sum --inputs=24,48 --attrs='{"axis": [1]}' --axes=a,b,c --out=sum.csv
"""

import csv
import io
import json
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from absl import app, flags, logging

import shardsim as ss
from shardsim.cli.options import progress
from shardsim.files import write_whole
from shardsim.verify.survey import Case, Row, every_layout, survey

OP = flags.DEFINE_string("op", "matmul", "A named op.")
INPUTS = flags.DEFINE_spaceseplist("inputs", "24,48 48,72", "Its inputs' shapes.")
ATTRS = flags.DEFINE_string("attrs", "{}", "Its attributes, as a JSON object.")
DEVICES = flags.DEFINE_integer("devices", 8, "How many devices to arrange.")
AXES = flags.DEFINE_list("axes", "x,y", "The mesh's axis names.")
POLICY = flags.DEFINE_enum("policy", "strict", ["strict", "xla"], "How conflicts are settled.")
OUT = flags.DEFINE_string("out", None, "The CSV file to write.", required=True)


def columns(row: Row) -> dict[str, object]:
    case, report = row.case, row.report
    ours = {"layouts": " ".join(map(str, report.predicted.layouts)), "bytes": report.predicted.bytes_sent}
    agreement = {"layouts_match": report.layouts_match, "traffic_matches": report.traffic_matches}
    return {
        **{f"mesh_{name}": size for name, size in case.mesh.shape.items()},
        "inputs": " ".join(str(tensor.on(case.mesh)) for tensor in case.inputs),
        "refused": row.refusal is not None,
        **{name: None if row.refusal else value for name, value in (ours | agreement).items()},
        "xla_layouts": " ".join(map(str, report.xla.layouts)),
        "xla_bytes": report.xla.bytes_sent,
        "values_match": report.values_match,
    }


def main(_: list[str]) -> int:
    logging.set_verbosity(logging.WARNING)
    try:
        inputs, attrs = [ss.Tensor(text) for text in INPUTS.value], json.loads(ATTRS.value)
        meshes = map(ss.Mesh, ss.mesh_shapes(DEVICES.value, AXES.value))
        cases = [case for mesh in meshes for case in every_layout(Case(OP.value, inputs, mesh, attrs))]
        with progress("Checking", len(cases)) as advance:
            rows = survey(cases, POLICY.value, on_progress=advance)
        writer = csv.DictWriter(text := io.StringIO(), columns(rows[0]))
        writer.writeheader()
        writer.writerows(map(columns, rows))
        write_whole(OUT.value, text.getvalue())
    except (ss.ShardsimError, json.JSONDecodeError) as error:
        raise app.UsageError(str(error), exitcode=2) from None
    return int(not all(row.report.ok for row in rows))


if __name__ == "__main__":
    app.run(main)
