"""The sizes at which a function is tried, with values for each and the results on one device."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from shardsim.errors import ShapeError
from shardsim.layout.axes import Shape
from shardsim.layout.mesh import Mesh
from shardsim.planning.plan import Plan
from shardsim.planning.predict import predict
from shardsim.rules.op import Type
from shardsim.verify import values
from shardsim.verify.inputs import candidate_inputs
from shardsim.verify.rule_check.blocks import Expected
from shardsim.verify.rule_check.function import Arrays, Request, evaluate, summary

Types = tuple[Type, ...]
Draw = Callable[..., Sequence[Any]]
"""`draw(rng, *shapes)` gives one array for each input."""

MOST_ELEMENTS = 2**20
"""In all inputs together."""
MOST_COMPUTED = 2**24
"""In any one result or intermediate."""
_QUICK_ELEMENTS = 2**14
"""Given sizes beyond this are tried only if the function takes no smaller ones."""
_MOST_GROWN = 2**17
"""Inputs of high rank are not resized to more elements than this."""
_FEW_ELEMENTS = 256
_SHARES_TRUE = (0.5, 0.1, 0.9)
"""With even odds alone, `any` and `all` would give the same on every block."""
_LEAST_ERROR = 1e-4
"""Blocks may round differently in ways that the function magnifies; a wrong rule is off by far more."""


@dataclass(eq=False)
class Case:
    operands: Types
    results: Types
    arrays: Arrays
    expected: Sequence[Expected]


class Cases:
    """One function at many sizes. Dimensions of equal size stay equal, and those of size 1 stay 1."""

    def __init__(
        self,
        function: Callable[..., Any],
        given: Types,
        resize: bool,
        draw: Draw | None,
        seed: int,
    ) -> None:
        self.function, self.given, self.resize, self.draw, self.seed = function, given, resize, draw, seed
        self.is_jax = _can_trace(function, given)
        self._checks: list[Callable[[Types], object]] = []
        self.at = functools.cache(self._case)
        self._takes = functools.cache(self._is_taken)

    def require(self, *checks: Callable[[Types], object] | None) -> None:
        """Each check raises at sizes that do not suit it, and must pass at the given ones."""
        self._checks += filter(None, checks)
        for check in self._checks:
            check(self.given)

    def results_at(self, types: Types) -> Types:
        if not self.is_jax:
            return self.at(types).results
        results = jax.tree.leaves(jax.eval_shape(self.function, *abstract(types)))
        return tuple(Type(result.shape, result.dtype) for result in results)

    def for_mesh(self, mesh: Mesh) -> list[Case]:
        """At sizes that every axis divides, at sizes that none does, and at the given sizes."""
        even = mesh.size * (2 if mesh.size < 4 else 1)
        uneven = next(size for size in itertools.count(5) if math.gcd(size, mesh.size) == 1)
        cases = []
        for size in even, uneven:
            with contextlib.suppress(ShapeError):  # sizes can trace, and yet not compile or give only NaN
                cases.append(self.at(self._resized(size)))
        if len(cases) < 2 or elements(self.given) <= _QUICK_ELEMENTS:
            cases.append(self.at(self.given))
        return list(dict.fromkeys(cases))

    def smaller(self, types: Types) -> list[Types]:
        """`types` with one of its sizes lowered, smallest first."""
        pairs = {(old, new) for old, new in zip(_sizes(self.given), _sizes(types)) if self.resize}
        found = [
            self._with(types, {old}, size) for old, new in sorted(pairs) for size in range(2, min(new, 9))
        ]
        return sorted(filter(self._takes, found), key=elements)

    def _resized(self, size: int) -> Types:
        """With as many dimensions at `size` as the function and its rule will take."""
        free = sorted({old for old in _sizes(self.given) if old > 1 and self.resize}, reverse=True)
        types = self.given
        for olds in [set(free), *({old} for old in free)]:
            changed = self._with(types, olds, size)
            if elements(changed) <= max(elements(types), _MOST_GROWN) and self._takes(changed):
                types = changed
        return types

    def _with(self, types: Types, olds: set[int], size: int) -> Types:
        return tuple(
            Type(tuple(size if old in olds else now for old, now in zip(given.shape, kind.shape)), kind.dtype)
            for given, kind in zip(self.given, types)
        )

    def _is_taken(self, types: Types) -> bool:
        try:
            for check in self._checks:
                check(types)
        except Exception:  # sizes that the user never gave, so any refusal of them is fair
            return False
        return all(0 not in result.shape for result in self.results_at(types))

    def _case(self, types: Types) -> Case:
        if elements(types) > MOST_ELEMENTS:
            raise ShapeError(
                f"Inputs of shapes {_shapes(types)} hold {elements(types):,} elements, and the limit is "
                f"{MOST_ELEMENTS:,}. A rule does not need large ones; pass smaller shapes."
            )
        plan = predict(self.function if self.is_jax else lambda *x: x, *abstract(types), mesh={"x": 1})
        if (largest := max(math.prod(kind.shape) for kind in plan.program.types)) > MOST_COMPUTED:
            raise ShapeError(
                f"Of inputs of shapes {_shapes(types)} the function makes an array of {largest:,} elements, "
                f"and the limit is {MOST_COMPUTED:,}. Pass smaller shapes."
            )
        arrays = [np.stack(draws) for draws in zip(*self._draws(types, plan))]
        (expected,) = evaluate([Request(self.function, arrays)], self.is_jax)
        if isinstance(expected, Exception):
            raise _cannot_take(types, expected) from expected
        if not any(result.size for result in expected):
            raise ShapeError(
                "The function returns no elements, so it has nothing to lay out. Return its results."
            )
        finite = [i for i, results in enumerate(zip(*expected)) if values.is_finite(results)]
        if not finite:
            raise ShapeError(
                "The function gives NaN or infinity on every generated input, and those would hide a wrong "
                "rule. Pass draw=lambda rng, *shapes: [...] to make inputs that suit it."
            )
        error = max(values.rounding({node.op for node in plan.program.nodes}), _LEAST_ERROR)
        return Case(
            types,
            tuple(Type(result.shape[1:], result.dtype) for result in expected),
            [array[finite] for array in arrays],
            [Expected.of(result[finite], error) for result in expected],
        )

    def _draws(self, types: Types, plan: Plan) -> list[Sequence[np.ndarray]]:
        rng, shapes = np.random.default_rng(self.seed), [kind.shape for kind in types]
        # A few elements can agree by chance, so small inputs are drawn more often.
        seeds = rng.integers(2**32, size=4 if elements(types) <= _FEW_ELEMENTS else 1).tolist()
        if self.draw:
            return [_checked(self.draw(rng, *shapes), types) for _ in seeds for _ in _SHARES_TRUE]
        # What a function outside JAX indexes cannot be seen, so its integers fit every dimension.
        limit = min((size for size in _sizes(types) if size > 1), default=2)

        def adjusted(x: np.ndarray, share_true: float) -> np.ndarray:
            if x.dtype == bool:
                return np.asarray(rng.random(x.shape) < share_true)
            return np.asarray(x % min(limit, 100)) if x.dtype.kind in "iu" and not self.is_jax else x

        draws = (pair for seed in seeds for pair in zip(candidate_inputs(plan, seed), _SHARES_TRUE))
        return [[adjusted(x, share) for x in arrays] for arrays, share in draws]


def abstract(types: Types) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(*kind) for kind in types]


def elements(types: Types) -> int:
    return sum(math.prod(kind.shape) for kind in types)


def _sizes(types: Types) -> Shape:
    return tuple(size for kind in types for size in kind.shape)


def _shapes(types: Types) -> str:
    return ", ".join(str(list(kind.shape)) for kind in types)


def _can_trace(function: Callable[..., Any], types: Types) -> bool:
    """If not, it may be NumPy's or another framework's, and running it will tell."""
    try:
        jax.eval_shape(function, *abstract(types))
    except Exception:
        return False
    return True


def _cannot_take(types: Types, error: Exception) -> ShapeError:
    return ShapeError(
        f"The function cannot take inputs of shapes {_shapes(types)} ({summary(error)}). "
        "Give one shape for each of its arguments, with a dtype where that is not float32, as in 'i32[8,4]'."
    )


def _checked(drawn: Sequence[Any], types: Types) -> list[np.ndarray]:
    if [np.shape(array) for array in drawn] != [kind.shape for kind in types]:
        raise ShapeError(f"draw must return a list of arrays of the shapes it is given: {_shapes(types)}.")
    return [np.asarray(array, kind.dtype) for array, kind in zip(drawn, types)]
