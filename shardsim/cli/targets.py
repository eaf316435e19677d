"""Loads the program that `FILE.py:NAME` names."""

import contextlib
import inspect
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardsim.cli.options import read_mesh
from shardsim.errors import ShardsimError, unknown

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


def load_target(text: str, mesh: str | None = None) -> Target:
    """`mesh`, as typed, replaces the program's own."""
    file, _, name = text.rpartition(":")
    if not file or not name.isidentifier():
        raise ShardsimError(
            f"{text!r} does not name a program. Write FILE.py:NAME, as in examples/mlp.py:train."
        )
    path = Path(file).expanduser()
    if not path.is_file():
        raise ShardsimError(f"There is no file {file}. Give its path from the current folder.")
    sys.path.insert(0, str(path.resolve().parent))  # as when Python runs it, so that it finds its neighbours
    with users_code(text):
        names = runpy.run_path(str(path), run_name=path.stem)
        cases = names.get("CASES")
        names |= cases if isinstance(cases, Mapping) else {}
        if name not in names:
            own = [
                key for key, value in names.items() if getattr(value, "__module__", path.stem) == path.stem
            ]
            raise ShardsimError(
                unknown(f"name in {file}:", name, [key for key in own if not key.startswith("_")])
            )
        target = _as_target(text, _built(text, names[name], mesh))
    if mesh is None:
        return target
    own_names = getattr(target.mesh, "axis_names", target.mesh)
    return target._replace(mesh=read_mesh(mesh, list(own_names or "xyzw")))


@contextlib.contextmanager
def users_code(text: str) -> Iterator[None]:
    """What it prints stays out of the results, and what it raises is bad input, told by its line."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except ShardsimError:
        raise
    except Exception as error:
        file = Path(text.rpartition(":")[0]).expanduser()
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
