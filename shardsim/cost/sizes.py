"""How many bytes of each value one device holds."""

import functools
from collections.abc import Callable
from math import prod
from typing import TypeVar

import numpy as np

from shardsim.layout.axes import Shape, block_shape
from shardsim.layout.dtypes import DType
from shardsim.planning.plan import Plan
from shardsim.program.graph import Program
from shardsim.rules.op import Type

Derived = TypeVar("Derived")


def once_per_plan(work_out: Callable[[Plan], Derived]) -> Callable[[Plan], Derived]:
    """Keeps the answer on the plan, as `functools.cached_property` would."""
    key = f"_{work_out.__name__}"

    @functools.wraps(work_out)
    def once(plan: Plan) -> Derived:
        if key not in vars(plan):
            vars(plan)[key] = work_out(plan)
        return vars(plan)[key]

    return once


def bytes_of(shape: Shape, dtype: DType) -> int:
    return prod(shape) * dtype.itemsize


@once_per_plan
def local_bytes(plan: Plan) -> np.ndarray:
    """For each value, padding included. Floats, since a mistaken layout can overflow an integer."""
    types, type_numbers, slots = _numbered_types(plan.program)
    pairs = type_numbers * len(plan.layouts) + np.asarray(plan.numbers, int)[slots]
    distinct, inverse = np.unique(pairs, return_inverse=True)
    sizes = []
    for pair in distinct.tolist():
        (shape, dtype), layout = types[pair // len(plan.layouts)], plan.layouts[pair % len(plan.layouts)]
        sizes.append(bytes_of(block_shape(shape, layout), dtype))
    return np.array(sizes, float)[inverse]


@Program.derives
def _numbered_types(program: Program) -> tuple[list[Type], np.ndarray, np.ndarray]:
    numbers: dict[Type, int] = {}
    numbered = [numbers.setdefault(kind, len(numbers)) for kind in program.types]
    return list(numbers), np.array(numbered, int), np.array(program.slots, int)
