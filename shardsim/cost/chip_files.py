"""Finds the chip that a user means: by name, or described in a file."""

import dataclasses
import difflib
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardsim.cost.chips import CHIPS, Chip
from shardsim.cost.files import read_object
from shardsim.cost.units import read_quantity
from shardsim.errors import ShardsimError, unknown

ChipLike = Chip | str | os.PathLike[str] | Mapping[str, Any]

_REQUIRED = ("flops", "memory", "memory_bandwidth", "link_bandwidth", "network_bandwidth")
_COUNTS = ("domain", "wrap", "tile")
_KEYS = ("like", *(field.name for field in dataclasses.fields(Chip)))


def chip_of(chip: ChipLike) -> Chip:
    """A built-in chip's name, the path of a JSON file, or that file's content as a dict."""
    if isinstance(chip, Chip):
        return chip
    if isinstance(chip, Mapping):
        return _described(chip, "custom")
    if not isinstance(chip, str | os.PathLike):
        raise ShardsimError(f"{chip!r} is not a chip. Give a name such as 'tpu-v5p', or a JSON file.")
    path = Path(chip)
    if str(chip).lower() in CHIPS or not (path.suffix or path.is_file()):
        return _named(chip)
    content = read_object(path, "a chip's JSON file")
    try:
        return _described(content, path.stem)
    except ShardsimError as error:
        raise ShardsimError(f"In {path}: {error}") from None


def _named(name: object) -> Chip:
    if str(name).lower() not in CHIPS:
        raise ShardsimError(f"{unknown('chip', name, CHIPS)} Or give a JSON file.")
    return CHIPS[str(name).lower()]


def _described(content: Mapping[str, Any], name: str) -> Chip:
    given = {key: value for key, value in content.items() if value is not None}
    for key in sorted(given.keys() - _KEYS):
        # Notes are welcome, but a misspelt figure must not quietly fall back on a default.
        if difflib.get_close_matches(str(key).lower(), _KEYS, cutoff=0.8):
            raise ShardsimError(unknown("key", key, _KEYS))
    fields: dict[str, Any] = {"name": str(given.get("name", name))}
    for key in given.keys() & set(_KEYS) - {"like", "name", "torus", "efficiency"}:
        fields[key] = (_read_count if key in _COUNTS else read_quantity)(given[key], key)
    if "torus" in given:
        fields["torus"] = _read_torus(given["torus"])
        if fields["torus"]:
            fields.setdefault("domain", math.prod(fields["torus"]))
    if "like" in given:
        chip = _named(given["like"]).replace(**fields)
    elif missing := [key for key in (*_REQUIRED, "domain") if key not in fields]:
        raise ShardsimError(
            f'The chip has no {", ".join(missing)}. Add them, or start from a chip: "like": "h100-sxm".'
        )
    else:
        chip = Chip(**fields)
    shares = given.get("efficiency", {})
    if not isinstance(shares, Mapping):
        raise ShardsimError(f'efficiency is {shares!r}; give shares by name, as in {{"matmul": 0.7}}.')
    for key in shares.keys() - vars(chip.efficiency).keys():
        raise ShardsimError(unknown("efficiency", key, vars(chip.efficiency)))
    shares = {key: share for key, share in shares.items() if share is not None}
    return chip.replace(efficiency=dataclasses.replace(chip.efficiency, **shares))


def _read_count(given: object, what: str) -> int:
    number = read_quantity(given, what)
    if number != int(number):
        raise ShardsimError(f"{what} is {given!r}; give a whole number.")
    return int(number)


def _read_torus(given: object) -> tuple[int, ...]:
    sides = given.lower().split("x") if isinstance(given, str) else given
    if not isinstance(sides, list | tuple) or len(sides) > 3:
        raise ShardsimError(f"torus is {given!r}; give a pod's shape of up to three sides, as in [16, 16].")
    return tuple(_read_count(side, "a side of the torus") for side in sides)
