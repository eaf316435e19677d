"""Seeded damage to text, for fuzzing readers."""

import string

_CHARACTERS = string.printable + "0123456789,/[](){}=" * 3 + "\0\u00d7\u00b2\u0663\u00e9\u2028\ufeff"


def garbled(pick, text, most=3):
    """With a few characters or short runs dropped, changed, added or repeated."""
    for _ in range(pick.randint(1, most)):
        start = pick.randrange(len(text) + 1)
        stop = start + pick.choice([0, 1, 1, 1, 4])
        text = text[:start] + pick.choice(["", pick.choice(_CHARACTERS), text[start:stop] * 2]) + text[stop:]
    return text
