"""Reads the JSON files that users describe chips and models in, and writes the files that they ask for."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from shardsim.errors import ShardsimError

FilePath = str | os.PathLike[str]
_MOST_BYTES = 10_000_000


def path_of(given: FilePath) -> Path:
    """A shell leaves `~` alone after `--html=`, and so does Python."""
    return Path(os.path.expanduser(given))


def read_object(path: FilePath, what: str) -> dict[str, Any]:
    try:
        with path_of(path).open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ShardsimError(f"Cannot read {path}: {error.strerror}. Give the path of {what}.") from None
    if len(content) > _MOST_BYTES:
        raise ShardsimError(
            f"{path} is over {_MOST_BYTES // 10**6} MB, too large to be {what}. Check the path."
        )
    try:
        found = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ShardsimError(f"{path} is not JSON: {error}. Give {what}.") from None
    if not isinstance(found, dict):
        raise ShardsimError(f"{path} holds no JSON object. Give {what}.")
    return found


def write_whole(path: FilePath, text: str) -> None:
    """The file is replaced in one step, so that a failure leaves what was there. Links to it stay."""
    target, content = path_of(path), text.encode(errors="backslashreplace")
    try:
        if target.exists() and not target.is_file():  # a pipe, or /dev/stdout, must not be replaced
            target.write_bytes(content)
            return
        target = target.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            (draft := Path(folder, "draft")).write_bytes(content)
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise _cannot_write(path, error.strerror) from None


def require_writable(path: FilePath) -> None:
    """For before long work, which a mistyped path would waste."""
    if os.path.isdir(path_of(path)):
        raise _cannot_write(path, "It is a folder")
    if not os.path.isdir(path_of(path).parent):
        raise _cannot_write(path, "Its folder does not exist")


def _cannot_write(path: FilePath, cause: str | None) -> ShardsimError:
    return ShardsimError(f"Cannot write {path}: {cause}. Choose a file in a folder that you can write to.")
