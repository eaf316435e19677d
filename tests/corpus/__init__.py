"""Whole programs of many kinds, each with the layouts that its author would choose."""

import random

import jax
from random_programs import random_spec

from corpus import details, features, learning, science
from corpus.registry import CASES

__all__ = ["CASES", "details", "features", "learning", "science", "shuffled"]


def shuffled(seed):
    """One of the programs, with random layouts on its arguments."""
    pick = random.Random(seed)
    names = sorted(name for name in CASES if "explicit" not in name)
    case = CASES[names[seed % len(names)]]()
    specs = jax.tree.map(lambda leaf: random_spec(pick, leaf.shape, case.mesh), case.args)
    return case._replace(in_specs=specs)
