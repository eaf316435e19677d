"""Quantities as people write them."""

import contextlib
import math
import re

from shardsim.errors import ShardsimError

_PREFIXES = "kmgtp"
_LARGEST = 1e30
_PER_SECOND = {"ns": 1e9, "us": 1e6, "\u00b5s": 1e6, "\u03bcs": 1e6, "ms": 1e3, "s": 1}
_QUANTITY = re.compile(
    r"(?P<number>[\d_]*\.?\d+(?:e[+-]?\d+)?)\s*(?:(?P<prefix>[kmgtp])(?P<binary>i)?)?"
    r"(?P<unit>b|bytes?|bits?|flops?)?(?P<rate>/s|ps)?",
    re.IGNORECASE,
)


def read_quantity(given: object, what: str) -> float:
    """A positive number, or text such as `80GB`, `80 GiB` or `400 Gbit/s`. Bits become bytes."""
    number = math.nan
    if isinstance(given, int | float) and not isinstance(given, bool):
        number = given
    elif isinstance(given, str) and (match := _QUANTITY.fullmatch(given.strip())):
        power = _PREFIXES.index(match["prefix"].lower()) + 1 if match["prefix"] else 0
        unit = match["unit"] or ""
        if unit == "b" and match["rate"] == "/s" and (match["prefix"] or "").islower():
            raise ShardsimError(f"{given!r} as {what} may be bytes or bits. Write it as 'GB/s' or 'Gbit/s'.")
        is_bits = unit.lower().startswith("bit") or (unit == "b" and bool(match["rate"]))
        number = float(match["number"].replace("_", "")) * (1024 if match["binary"] else 1000) ** power
        number /= 8 if is_bits else 1
    if not 0 < number < _LARGEST:
        raise ShardsimError(
            f"Cannot read {given!r} as {what}. Give a positive number, or text such as '80GB' or '2 TB/s'."
        )
    return number


def read_seconds(given: object, what: str) -> float:
    """A number of seconds, or text such as `5 us`. A latency may be zero."""
    text = str(given).strip().lower()
    unit = next((unit for unit in _PER_SECOND if text.endswith(unit)), "")
    with contextlib.suppress(ValueError):
        if 0 <= (seconds := float(text.removesuffix(unit)) / _PER_SECOND.get(unit, 1)) < _LARGEST:
            return seconds
    raise ShardsimError(f"Cannot read {given!r} as {what}. Give seconds, or text such as '5 us'.")
