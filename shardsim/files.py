"""Writes the files that users ask for."""

import tempfile
from pathlib import Path

from shardsim.errors import ShardsimError


def write_whole(path: str | Path, text: str) -> None:
    """The file is replaced in one step, so that a failure leaves what was there."""
    path = Path(path)
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (draft := Path(folder, "draft")).write_text(text, encoding="utf-8", newline="")
            draft.replace(path)
    except OSError as error:
        raise ShardsimError(
            f"Cannot write {path}: {error.strerror}. Choose a file in a folder that you can write to."
        ) from None
