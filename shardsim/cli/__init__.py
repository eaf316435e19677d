"""The `shardsim` command. Nothing here imports JAX until a command runs, so `--help` is instant."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from absl.flags import argparse_flags

from shardsim import __version__
from shardsim.cli import check, explain, search, sweep
from shardsim.cli.interrupts import interruptible
from shardsim.errors import ShardsimError

COMMANDS = (check, explain, sweep, search)
"""Modules with a docstring, `EXAMPLES`, `add_arguments(parser)`, and `run(args)` for the exit status."""
BAD_INPUT, INTERRUPTED = 2, 130

_EPILOG = """\
examples:
  shardsim check
  shardsim check matmul 64/y,32/x 32,48 --mesh x=2,y=3
  shardsim explain examples/mlp.py:train --mesh data=2,model=4 --check
  shardsim sweep config.json --devices 4096 --chip tpu-v5p --batch 4096 --sequence 4096

exit status: 0 if all is ok, 1 if a check failed, 2 on bad input
"""


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # XLA's warnings repeat what the output says
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a pipe on Windows has no block characters
    try:
        with interruptible():
            return args.command.run(args)
    except ShardsimError as error:
        from shardsim.cli.options import console
        from shardsim.views.text import plain

        console(stderr=True).print(plain(f"shardsim: {error}"), soft_wrap=True)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _parser() -> argparse.ArgumentParser:
    raw = argparse.RawDescriptionHelpFormatter
    description = "Predict how XLA will shard a JAX program, and check the answer."
    parser = argparse_flags.ArgumentParser(
        prog="shardsim", description=description, epilog=_EPILOG, formatter_class=raw
    )
    parser.add_argument("--version", action="version", version=f"shardsim {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=_Subcommand)
    for command in COMMANDS:
        name, summary = command.__name__.rpartition(".")[2], command.__doc__ or ""
        epilog = f"examples:\n{command.EXAMPLES}"
        subparser = subparsers.add_parser(
            name, help=summary.partition("\n")[0], description=summary, epilog=epilog, formatter_class=raw
        )
        command.add_arguments(subparser)
        subparser.set_defaults(command=command)
    return parser


class _Subcommand(argparse.ArgumentParser):
    """Lets options stand between positional arguments."""

    _is_parsing = False

    def parse_known_args(self, args=None, namespace=None):  # type: ignore[no-untyped-def]
        if self._is_parsing:  # intermixed parsing calls this method itself
            return super().parse_known_args(args, namespace)
        self._is_parsing = True
        return self.parse_known_intermixed_args(args, namespace)
