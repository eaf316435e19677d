"""Reads the JSON files that users describe chips and models in."""

import json
import os
from pathlib import Path
from typing import Any

from shardsim.errors import ShardsimError

_MOST_BYTES = 10_000_000


def read_object(path: str | os.PathLike[str], what: str) -> dict[str, Any]:
    try:
        with Path(path).open("rb") as file:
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
