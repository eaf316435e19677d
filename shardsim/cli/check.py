"""Run named ops sharded, and compare them with NumPy and with XLA.

With no op, checks the built-in cases. A tensor is its sizes, each with the mesh axes that split
it: 64/x,32 or 'i32[64/x/y,32]'. An attribute is name=value.
"""

import argparse
import ast
from typing import Any

import shardsim as ss
from shardsim.cli.options import (
    add_html_flag,
    add_json_flag,
    console,
    print_json,
    progress,
    read_mesh,
    write_page,
)

EXAMPLES = """\
  shardsim check
  shardsim check matmul 64/y,32/x 32,48
  shardsim check sum 8/data,6/model axis=[1] --mesh data=4,model=2 --policy xla
  shardsim check matmul 64,32 32,48 --output 64/x,48/y
  shardsim check matmul 12,6 6,18 --all-layouts --mesh 2x3 --mesh 2x2 --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", nargs="?", help="matmul, add, layer_norm, concat, sum, einsum, ...")
    parser.add_argument(
        "words", nargs="*", metavar="TENSOR|ATTRIBUTE", help="the op's inputs, and its attributes"
    )
    parser.add_argument("--mesh", action="append", help="x=2,y=3 (the default) or 2x3; repeat it for several")
    parser.add_argument(
        "--policy", choices=("strict", "xla"), default="strict", help="how conflicts are settled"
    )
    layouts = parser.add_mutually_exclusive_group()
    layouts.add_argument("--all-layouts", action="store_true", help="try every layout of the inputs")
    layouts.add_argument(
        "--output", action="append", metavar="TENSOR", help="infer in reverse, from this output"
    )
    parser.add_argument("--seed", type=int, default=0, help="for the random inputs")
    add_json_flag(parser)
    add_html_flag(parser)


def run(args: argparse.Namespace) -> int:
    from shardsim.planning.plan import FORMAT_VERSION
    from shardsim.verify.survey import survey
    from shardsim.views.text import check_table

    if args.seed < 0:
        raise ss.ShardsimError(f"--seed is {args.seed}; give 0 or more.")
    cases = [case for mesh in args.mesh or ["2x3"] for case in _cases(args, ss.Mesh(read_mesh(mesh)))]
    with progress("Checking", len(cases)) as advance:
        rows = survey(cases, args.policy, args.seed, advance)
    ok = all(row.report.ok for row in rows)
    if args.json:
        print_json({"format": FORMAT_VERSION, "ok": ok, "rows": [row.to_dict() for row in rows]})
    else:
        console().print(check_table(rows))
    write_page(args.html, rows)
    return 0 if ok else 1


def _cases(args: argparse.Namespace, mesh: "ss.Mesh") -> list[Any]:
    from shardsim.verify.survey import Case, built_in_cases, every_layout

    if args.op is None:
        if args.all_layouts or args.output:
            raise ss.ShardsimError(
                "Name an op and its inputs too, as in: shardsim check matmul 12,6 6,18 --all-layouts"
            )
        return built_in_cases(mesh)
    attrs = {
        name: _value(text) for name, is_attr, text in (word.partition("=") for word in args.words) if is_attr
    }
    for name in attrs.keys() & {"op", "mesh", "policy", "outputs"}:
        raise ss.ShardsimError(f"{name} is not an attribute of {args.op}. See the options in --help.")
    inputs = [ss.Tensor(word) for word in args.words if "=" not in word]
    case = Case(args.op, inputs, mesh, attrs, args.output and [ss.Tensor(text) for text in args.output])
    if args.all_layouts:
        return every_layout(case)
    case.infer(args.policy)  # for layouts that were typed in, a refusal is an error
    return [case]


def _value(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text.lower(), text))
    except (ValueError, SyntaxError):
        return text
