"""The options that choose a program: a config.json, a preset's name, or FILE.py:NAME."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from shardsim.cli import targets
from shardsim.cli.options import console, read_mesh
from shardsim.errors import ShardsimError
from shardsim.files import path_of

if TYPE_CHECKING:
    from shardsim.models import Workload

MODEL_AXES = ("data", "tensor")
"""What sizes alone, as in `8x4`, stand for."""
_FOR_BOTH = ("batch", "sequence", "dtype")
_FOR_TRAINING = ("remat", "accumulation", "param_dtype", "sequence_parallel")


def add_program_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target", metavar="PROGRAM", help="a config.json, a preset such as llama3-70b, or FILE.py:NAME"
    )
    group = parser.add_argument_group("for a config.json or a preset")
    group.add_argument("--batch", type=int, help="sequences in one step, on all devices together")
    group.add_argument("--sequence", type=int, help="tokens in each sequence, or in the KV cache")
    group.add_argument(
        "--decode", action="store_true", default=None, help="a decoding step, not a training one"
    )
    group.add_argument("--dtype", help="what the work is done in (default: bfloat16)")
    group.add_argument("--param-dtype", help="what parameters and moments are kept in (default: float32)")
    group.add_argument(
        "--remat", help="what blocks keep: none, dots+attention, dots, attention or full (default: full)"
    )
    group.add_argument("--accumulation", type=int, help="take the batch in this many parts (default: 1)")
    group.add_argument(
        "--sequence-parallel",
        action=argparse.BooleanOptionalAction,
        help="between blocks, split tokens over the tensor axis (default: no)",
    )


def is_users_program(text: str) -> bool:
    file, _, name = text.rpartition(":")
    return text.endswith(".py") or file.endswith(".py") or (bool(file) and name.isidentifier())


@contextlib.contextmanager
def program_of(
    args: argparse.Namespace, axes: list[str] | None = None, mesh: str | None = None
) -> Iterator[targets.Target]:
    """Trace it inside the context, which tells errors in a user's program by their line.

    The target's mesh is `mesh`, as typed, or has `axes` of size 1, or is the program's own, if any.
    """
    if not is_users_program(args.target):
        sizes = read_mesh(mesh, MODEL_AXES) if mesh else None
        step = _model_step(args, list(sizes) if sizes else axes)
        yield targets.Target(step.fn, step.args, sizes or dict.fromkeys(step.axes, 1), **step.options)
        return
    _refuse(_given(args, *_FOR_BOTH, *_FOR_TRAINING, "decode"), "FILE.py:NAME, which sets its own sizes")
    target = targets.load_target(args.target, ",".join(f"{axis}=1" for axis in axes) if axes else mesh)
    with targets.users_code(args.target):
        yield target


def _model_step(args: argparse.Namespace, axes: list[str] | None) -> "Workload":
    from shardsim import models
    from shardsim.views.text import plain

    try:
        model = models.load(args.target)
    except ShardsimError as error:
        is_file = os.path.exists(path_of(args.target))
        raise ShardsimError(
            f"{error}{'' if is_file else ' A program of your own is FILE.py:NAME.'}"
        ) from None
    if args.batch is None or args.sequence is None:
        raise ShardsimError("A model needs the size of its step. Add, say, --batch 1024 --sequence 4096.")
    for note in model.notes:
        console(stderr=True).print(plain(note, "yellow"))
    if args.decode:
        _refuse(_given(args, *_FOR_TRAINING), "--decode")
        return models.decode_step(model, axes=axes, **_given(args, *_FOR_BOTH))
    return models.train_step(model, axes=axes, **_given(args, *_FOR_BOTH, *_FOR_TRAINING))


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _refuse(given: dict[str, Any], what: str) -> None:
    for name in given:
        raise ShardsimError(f"--{name.replace('_', '-')} does not apply to {what}. Leave it out.")
