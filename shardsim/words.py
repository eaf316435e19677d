"""Sizes, times, counts and long lists, as a person reads them."""

from collections.abc import Iterable


def format_bytes(size: float) -> str:
    """In decimal units, to three figures."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if abs(size) < 999.5 or unit == "TB":
            break
        size /= 1000
    return f"{size:.3g} {unit}" if abs(size) < 999.5 else f"{size:,.0f} {unit}"


def format_seconds(seconds: float) -> str:
    """To three figures."""
    if not seconds:
        return "0 s"
    unit, scale = (
        ("µs", 1e6) if abs(seconds) < 0.9995e-3 else ("ms", 1e3) if abs(seconds) < 0.9995 else ("s", 1)
    )
    return f"{seconds * scale:.3g} {unit}" if abs(seconds) < 999.5 else f"{seconds:,.0f} s"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def first_of(items: Iterable[object], most: int, what: str = "") -> list[str]:
    """At `most` so many as text, then a line that counts the rest."""
    items = list(items)
    return [*map(str, items[:most]), *the_rest(len(items), most, what)]


def the_rest(total: int, shown: int, what: str = "") -> list[str]:
    """One line such as `and 3 more findings`, or none."""
    return [f"and {total - shown:,} more {what}".rstrip()] if total > shown else []
