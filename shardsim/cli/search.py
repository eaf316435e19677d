"""Find the mesh, layouts and constraints with the least step time."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from shardsim.cli import targets
from shardsim.cli.model_options import MODEL_AXES, add_program_arguments, is_users_program, program_of
from shardsim.cli.options import (
    add_html_flag,
    add_json_flag,
    console,
    print_json,
    progress,
    read_mesh,
    write_page,
)
from shardsim.errors import ShardsimError

if TYPE_CHECKING:
    from shardsim.explore.search import Found, Suggestions

EXAMPLES = f"""\
  shardsim search config.json --devices 64 --chip tpu-v5p --batch 64 --sequence 4096
  shardsim search examples/mlp.py:train --devices 8 --chip h100-sxm --free --time-limit 30
  shardsim search examples/mlp.py:train --mesh data=2,model=4 --chip h100-sxm --suggest

{targets.HELP}
The exit status is 1 if nothing fits.
"""
_PERCENT = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--chip", required=True, help="a name such as tpu-v5p or h100-sxm, or a JSON file")
    parser.add_argument("--devices", type=int, help="how many chips; every mesh shape of them is tried")
    parser.add_argument("--axes", help="names for the mesh's axes, major first; by default the program's own")
    parser.add_argument("--mesh", help="one mesh to search, as in data=8,model=4, in place of --devices")
    parser.add_argument("--memory-limit", help="per device, as in 70GB; by default all that the chip has")
    parser.add_argument("--time-limit", type=float, metavar="SECONDS", help="then finish the best so far")
    parser.add_argument(
        "--tolerance",
        type=float,
        default=0.05,
        help="the share of time to give up for less traffic (default: 0.05)",
    )
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--free", action="store_true", help="ignore the program's own specs and constraints")
    either.add_argument(
        "--suggest", action="store_true", help="keep every layout, and suggest constraints to add"
    )
    add_json_flag(parser)
    add_html_flag(parser)
    add_program_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from shardsim.explore.search import NothingFits
    from shardsim.planning.plan import FORMAT_VERSION
    from shardsim.views.text import plain

    try:
        with _native_output_to_stderr():
            found = _search(args)
    except NothingFits as error:
        if args.json:
            print_json({"format": FORMAT_VERSION, "error": str(error), "least_memory": error.least_memory})
        else:
            console().print(plain(error, "bold red"))
        return 1
    write_page(args.html, found, chip=args.chip)
    if args.json:
        print_json(found.to_dict())
    else:
        console().print(found, soft_wrap=True)  # code to paste must not be folded
    return 0


@contextlib.contextmanager
def _native_output_to_stderr() -> Iterator[None]:
    """HiGHS now and then prints a line of its own, which would spoil the JSON."""
    own = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(own, 1)
        os.close(own)


def _search(args: argparse.Namespace) -> "Found | Suggestions":
    from shardsim.explore.search import search, suggest
    from shardsim.layout.mesh import Mesh

    if args.devices is not None and (args.mesh or args.suggest):
        raise ShardsimError("--devices tries every mesh, but --mesh and --suggest are for one. Leave it out.")
    if args.axes and args.devices is None:
        raise ShardsimError(
            "--axes goes with --devices. With --mesh, name the axes there, as in data=8,model=4."
        )
    axes = args.axes.replace(",", " ").split() if args.axes else None
    mesh = read_mesh(args.mesh, MODEL_AXES) if args.mesh else None
    is_model = not is_users_program(args.target)
    names = (axes or list(mesh or MODEL_AXES)) if is_model else None
    is_free = args.free or (is_model and not args.suggest)
    with program_of(args, names) as target, progress("Searching", _PERCENT) as advance:
        own = Mesh.of(target.mesh).axis_names if target.mesh else None
        options: dict[str, Any] = {
            "chip": args.chip,
            "memory_limit": args.memory_limit,
            "time_limit": args.time_limit,
            "donate_argnums": target.donate_argnums,
            "in_specs": None if is_free else target.in_specs,
            "out_specs": None if is_free else target.out_specs,
        }
        if args.devices is not None:
            options |= {"devices": args.devices, "axes": axes or own or target.named_axes or None}
        elif args.mesh or (own and not is_model):
            options["mesh"] = read_mesh(args.mesh, own or "xyzw") if args.mesh else target.mesh
        else:
            raise ShardsimError(
                f"{args.target} names no mesh. Add, say, --devices 64 or --mesh data=8,model=8."
            )
        if args.suggest:
            return suggest(target.fn, *target.args, **options)
        shown = 0

        def report(done: int, total: int) -> None:
            nonlocal shown
            advance(_PERCENT * done // total - shown)
            shown = _PERCENT * done // total

        return search(
            target.fn,
            *target.args,
            tolerance=args.tolerance,
            keep_constraints=not is_free,
            progress=report,
            **options,
        )
