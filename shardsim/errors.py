"""The errors that bad input raises."""

import difflib
from collections.abc import Iterable


class ShardsimError(ValueError):
    """Input that shardsim cannot use. The message names the cause and the fix."""


class ShardingError(ShardsimError):
    """Layouts that are not valid on their mesh, or that cannot be merged."""


class ShapeError(ShardsimError):
    """Shapes that do not fit the op."""


class DeviceError(ShardsimError):
    """A mesh that this machine cannot run."""


class CompileError(ShardsimError):
    """XLA itself cannot compile the program with these layouts, so there is nothing to compare with."""


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """The message for a name that is not among the `known` ones, with the likely intended one."""
    names = list(known)
    close = difflib.get_close_matches(str(name), names, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    choices = f"Choose from: {', '.join(names)}." if names else "There are none; leave it out."
    return f"Unknown {what} {name!r}.{guess} {choices}"
