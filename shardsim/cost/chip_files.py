"""Finds the chip that a user means: by name, or described in a file."""

import dataclasses
import difflib
import math
import os
import re
from collections.abc import Mapping
from typing import Any

from shardsim.cost.chips import CHIPS, FIGURES, Chip
from shardsim.cost.units import read_quantity, read_seconds
from shardsim.errors import ShardsimError, unknown
from shardsim.files import path_of, read_object

ChipLike = Chip | str | os.PathLike[str] | Mapping[str, Any]

_COUNTS = ("domain", "wrap", "tile")
_LEAST_FIGURE = 100_000
_FIGURE_WORDS = re.compile("flop|mem|hbm|bandwidth", re.IGNORECASE)
_KEYS = ("like", *(field.name for field in dataclasses.fields(Chip)))


def chip_of(chip: ChipLike) -> Chip:
    """A built-in chip's name, the path of a JSON file, or that file's content as a dict."""
    if isinstance(chip, Chip):
        return chip
    if isinstance(chip, Mapping):
        return _described(chip, "custom")
    if not isinstance(chip, str | os.PathLike):
        raise ShardsimError(f"{chip!r} is not a chip. Give a name such as 'tpu-v5p', or a JSON file.")
    path = path_of(chip)
    if str(chip).lower() in CHIPS or not (path.suffix or os.path.exists(path)):
        return _named(chip)
    content = read_object(path, "a chip's JSON file")
    try:
        return _described(content, path.stem)
    except ShardsimError as error:
        raise ShardsimError(f"In {path}: {error}") from None


def limited_chip(chip: ChipLike, memory_limit: float | str | None) -> Chip:
    chip = chip_of(chip)
    if memory_limit is None:
        return chip
    return chip.replace(memory=read_quantity(memory_limit, "a memory limit"))


def _named(name: object) -> Chip:
    key = re.sub(r"[\s_]+", "-", str(name).strip().lower())
    if key in CHIPS:
        return CHIPS[key]
    # By spelling alone, the nearest to `h100` would be `h200`.
    longer = [known for known in CHIPS if key in known.split("-")]
    guess = f"Unknown chip {name!r}. Did you mean {longer[0]!r}?" if len(longer) == 1 else None
    raise ShardsimError(f"{guess or unknown('chip', name, CHIPS)} Or give a JSON file.")


def _described(content: Mapping[str, Any], name: str) -> Chip:
    given = {key: value for key, value in content.items() if value is not None}
    for key in sorted(given.keys() - _KEYS):
        # Notes are welcome, but a misspelt figure must not quietly fall back on a default.
        is_misspelt = difflib.get_close_matches(str(key).lower(), _KEYS, cutoff=0.8)
        if is_misspelt or ("like" in given and _holds_a_figure(key, given[key])):
            raise ShardsimError(unknown("key", key, _KEYS))
    fields: dict[str, Any] = {"name": str(given.get("name", name))}
    for key in given.keys() & set(_KEYS) - {"like", "name", "torus", "efficiency"}:
        fields[key] = _read_field(given[key], key)
    if "torus" in given:
        fields["torus"] = _read_torus(given["torus"])
        if fields["torus"]:
            fields.setdefault("domain", math.prod(fields["torus"]))
    if "like" in given:
        chip = _named(given["like"]).replace(**fields)
    elif missing := [key for key in (*FIGURES, "domain") if key not in fields]:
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


def _holds_a_figure(key: object, value: object) -> bool:
    if isinstance(value, Mapping):
        return any(_holds_a_figure(*item) for item in value.items() if not isinstance(item[1], Mapping))
    return bool(_FIGURE_WORDS.search(str(key))) and str(value)[:1].isdigit()


def _read_field(given: object, key: str) -> float:
    if key in _COUNTS:
        return _read_count(given, key)
    number = (read_seconds if key.endswith("_seconds") else read_quantity)(given, key)
    if key in FIGURES and number < _LEAST_FIGURE:
        raise ShardsimError(f"{key} is only {given!r}. Add its unit, as in '80 GB' or '990 TFLOP/s'.")
    return number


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
