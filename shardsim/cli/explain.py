"""Show how XLA will shard a program, and which lines cause traffic, without compiling it."""

import argparse

import shardsim as ss
from shardsim.cli import targets
from shardsim.cli.model_options import add_program_arguments, is_users_program, program_of
from shardsim.cli.options import add_html_flag, add_json_flag, console, print_json, progress, write_page

EXAMPLES = f"""\
  shardsim explain examples/mlp.py:train --mesh data=8,model=4
  shardsim explain examples/mlp.py:train --mesh data=2,model=4 --check
  shardsim explain llama3-8b --mesh fsdp=16,tensor=4 --batch 64 --sequence 4096 --json

{targets.HELP}
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--mesh", help="axis sizes, as in data=8,model=4; by default the program's own")
    parser.add_argument("--check", action="store_true", help="also compile and run it, and compare")
    parser.add_argument("--lines", type=int, default=8, help="how many source lines to list (default: 8)")
    parser.add_argument("--chip", help="also estimate the step time on this chip, or the one in this file")
    add_json_flag(parser)
    add_html_flag(parser)
    add_program_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from shardsim.views.cost_text import estimate_summary, findings_list
    from shardsim.views.text import plan_check, plan_summary

    chip = None if args.chip is None else ss.chip_of(args.chip)
    with program_of(args, mesh=args.mesh) as (fn, arguments, mesh, in_specs, out_specs, donated):
        if not (args.mesh or (mesh is not None and is_users_program(args.target))):
            raise ss.ShardsimError(f"{args.target} names no mesh. Add one, as in --mesh data=8,tensor=4.")
        plan = ss.predict(
            fn, *arguments, mesh=mesh, in_specs=in_specs, out_specs=out_specs, donate_argnums=donated
        )
        with progress("Compiling"):
            report = ss.check(plan) if args.check else None
    estimate = ss.estimate(plan, chip) if chip else None
    if args.json:
        extras = {"check": report, "estimate": estimate}
        print_json(
            plan.to_dict() | {name: extra.to_dict() for name, extra in extras.items() if extra is not None}
        )
    else:
        parts = [
            plan_summary(plan, max(args.lines, 0)),
            findings_list(plan.findings) if plan.findings else None,
            estimate and estimate_summary(estimate),
            None if report is None else plan_check(report),
        ]
        console().print(*[row for part in parts if part for row in ("", part)][1:])
    write_page(args.html, [report, plan], chip=chip)
    return 0 if report is None or report.ok else 1
