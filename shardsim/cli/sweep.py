"""Rank every mesh shape of some devices by step time, among those that fit."""

import argparse
from collections.abc import Sequence

from shardsim.cli import targets
from shardsim.cli.model_options import add_program_arguments, program_of
from shardsim.cli.options import (
    add_html_flag,
    add_json_flag,
    console,
    output_file,
    print_json,
    progress,
    write_page,
)
from shardsim.errors import ShardsimError
from shardsim.files import write_whole

EXAMPLES = f"""\
  shardsim sweep config.json --devices 4096 --chip tpu-v5p --batch 4096 --sequence 4096
  shardsim sweep llama3-70b --devices 8 --chip h200 --batch 64 --sequence 8192 --decode
  shardsim sweep examples/mlp.py:train --devices 64 --chip h100-sxm --csv meshes.csv

{targets.HELP}
A sweep builds the program once, with axes of size 1. The exit status is 1 if no mesh works.
"""
_TALKATIVE = ("model", "tensor", "tp", "mp")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--devices", type=int, required=True, help="how many chips")
    parser.add_argument("--chip", required=True, help="a name such as tpu-v5p or h100-sxm, or a JSON file")
    parser.add_argument(
        "--axes", help="mesh axes, major first, as in data,fsdp,tensor; by default the program's own"
    )
    parser.add_argument("--memory-limit", help="per device, as in 70GB; by default all that the chip has")
    parser.add_argument(
        "--slice-size", type=int, help="chips in each TPU slice or GPU node, if not the chip's usual"
    )
    parser.add_argument("--top", type=int, default=10, help="how many meshes to list (default: 10)")
    parser.add_argument(
        "--diff", action="store_true", help="also show how the second mesh differs from the best"
    )
    parser.add_argument("--csv", metavar="FILE", type=output_file, help="also write every mesh to this file")
    add_json_flag(parser)
    add_html_flag(parser)
    add_program_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from shardsim.cost.chip_files import chip_of
    from shardsim.explore.diff import diff
    from shardsim.explore.sweep import sweep
    from shardsim.views import cost_text

    chip = chip_of(args.chip)
    chip = chip if args.slice_size is None else chip.replace(domain=args.slice_size)
    axes = args.axes.replace(",", " ").split() if args.axes else None
    with program_of(args, axes) as target, progress("Sweeping"):
        found = sweep(
            target.fn,
            *target.args,
            devices=args.devices,
            axes=_axes_of(target),
            chip=chip,
            in_specs=target.in_specs,
            out_specs=target.out_specs,
            donate_argnums=target.donate_argnums,
            memory_limit=args.memory_limit,
        )
    write_page(args.html, found)
    if args.csv:
        write_whole(args.csv, found.to_csv(rejected=True))
    change = diff(found[0].plan, found[1].plan, found.chip) if args.diff and len(found) > 1 else None
    if args.json:
        print_json(found.to_dict() | ({} if change is None else {"diff": change.to_dict()}))
    else:
        show = console().print
        show(cost_text.sweep_table(found, max(args.top, 1)))
        if nearest := found[0] if found else found.rejected[0].row:
            show(cost_text.row_summary(nearest, "Best" if found else "Nearest to fitting"))
        if change is not None:
            show("", cost_text.diff_table(change))
    return 0 if found else 1


def _axes_of(target: targets.Target) -> Sequence[str]:
    """Those of its mesh, or else those that its specs name, with tensor parallelism on the best wires."""
    from shardsim.layout.mesh import Mesh

    if target.mesh is not None:
        return Mesh.of(target.mesh).axis_names
    if not (names := target.named_axes):
        raise ShardsimError("The program names no mesh axes. Give them, as in --axes data,model.")
    return sorted(names, key=_TALKATIVE.__contains__)
