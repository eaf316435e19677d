"""Loads the program that `FILE.py:NAME` names."""

import contextlib
import inspect
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardsim.cli.options import read_mesh
from shardsim.errors import ShardsimError, unknown
from shardsim.files import path_of

HELP = """\
NAME is a function that returns, or a variable that holds, (fn, args), (fn, args, in_specs),
(fn, args, mesh, in_specs), or a dict with those keys and perhaps out_specs and donate_argnums.
If the function has a parameter called mesh, it is given the axis sizes from --mesh."""
_FIELDS_BY_LENGTH = {2: ("fn", "args"), 3: ("fn", "args", "in_specs"), 4: ("fn", "args", "mesh", "in_specs")}


class Target(NamedTuple):
    fn: Callable[..., Any]
    args: Sequence[Any]
    mesh: Any = None
    in_specs: Any = None
    out_specs: Any = None
    donate_argnums: Sequence[int] = ()

    @property
    def named_axes(self) -> list[str]:
        """The axes in its specs, in the order that they first occur."""
        import jax

        specs = [getattr(leaf, "spec", leaf) for leaf in jax.tree.leaves((self.in_specs, self.out_specs))]
        names = jax.tree.leaves([tuple(spec) for spec in specs if isinstance(spec, jax.P)])
        return list(dict.fromkeys(name for name in names if isinstance(name, str)))


def load_target(text: str, mesh: str | None = None) -> Target:
    """`mesh`, as typed, replaces the program's own."""
    file, _, name = text.rpartition(":")
    if not file or not name.isidentifier():
        raise ShardsimError(
            f"{text!r} does not name a program. Write FILE.py:NAME, as in examples/mlp.py:train."
        )
    with users_code(text):
        target = _as_target(text, _built(text, _named_in(file, name), mesh))
    if mesh is None:
        return target
    sizes = read_mesh(mesh, list(getattr(target.mesh, "axis_names", target.mesh) or "xyzw"))
    if not set("=:") & set(mesh) and not set(target.named_axes) <= sizes.keys():
        example = ",".join(f"{axis}=2" for axis in target.named_axes)
        raise ShardsimError(f"Mesh {mesh!r} does not say which axis is which. Name each, as in {example}.")
    return target._replace(mesh=sizes)


def _named_in(file: str, name: str) -> Any:
    path = path_of(file)
    if not os.path.isfile(path):
        raise ShardsimError(f"There is no file {file}. Give its path from the current folder, ending in .py.")
    # Its imports are found beside it, as with `python FILE`, or from here, as with `python -m`.
    sys.path[:] = [str(path.resolve().parent), *sys.path, os.getcwd()]
    words, sys.argv = sys.argv, [file]  # a script that reads flags must not see ours
    try:
        names = runpy.run_path(str(path), run_name=path.stem)
    finally:
        sys.argv = words
    cases = names.get("CASES")
    names |= cases if isinstance(cases, Mapping) else {}
    if name not in names:
        own = [key for key, value in names.items() if getattr(value, "__module__", path.stem) == path.stem]
        raise ShardsimError(
            unknown(f"name in {file}:", name, [key for key in own if not key.startswith("_")])
        )
    return names[name]


@contextlib.contextmanager
def users_code(text: str) -> Iterator[None]:
    """What it prints stays out of the results, and what it raises is bad input, told by its line."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except ShardsimError:
        raise
    except (Exception, SystemExit) as error:
        file = path_of(text.rpartition(":")[0])
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) == file
        ]
        place = f"{file}:{frames[-1].lineno}" if frames else text
        raise ShardsimError(f"{place} raised {type(error).__name__}: {error}") from error


def _built(text: str, found: Any, mesh: str | None) -> Any:
    if not callable(found):
        return found
    signature = inspect.signature(found)
    given = {"mesh": read_mesh(mesh)} if mesh and "mesh" in signature.parameters else {}
    try:
        signature.bind(**given)
    except TypeError:
        raise ShardsimError(f"{text} takes arguments that shardsim cannot guess. {HELP}") from None
    return found(**given)


def _as_target(text: str, value: Any) -> Target:
    if isinstance(value, tuple | list) and len(value) in _FIELDS_BY_LENGTH:
        value = dict(zip(_FIELDS_BY_LENGTH[len(value)], value))
    if not (
        isinstance(value, Mapping)
        and callable(value.get("fn"))
        and isinstance(value.get("args"), tuple | list)
    ):
        raise ShardsimError(f"{text} does not give a function and a tuple of its arguments. {HELP}")
    for key in value.keys() - set(Target._fields):
        raise ShardsimError(unknown(f"key in {text}:", key, Target._fields))
    return Target(**value)
