"""Places a mesh on the wires: a switch or a torus inside each domain, and a network between domains."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from math import gcd, prod
from typing import NamedTuple

from shardsim.cost.chips import Chip
from shardsim.layout.axes import Axes, Shape
from shardsim.layout.mesh import divisors


class Run(NamedTuple):
    """The part of a group of devices that lies along one side of the domain."""

    length: int
    spacing: int = 1
    """Members are this many chips apart, so as many groups share each link."""
    is_ring: bool = False


class Spread(NamedTuple):
    """Where a group of devices sits."""

    runs: tuple[Run, ...]
    domains: int

    @property
    def inside(self) -> int:
        """Its members in each domain."""
        return prod(run.length for run in self.runs)


class _Digit(NamedTuple):
    """One prime factor of a mesh axis."""

    after: int
    """The product of the axis's more minor factors."""
    size: int
    side: int | None
    """None if it counts domains."""
    spacing: int


class Placement:
    """Minor axes get the best wires, as in `jax.make_mesh`; major ones cross the network first."""

    def __init__(self, axes: Axes, chip: Chip) -> None:
        self.shape = domain_shape(prod(axis.size for axis in axes), chip.domain, chip.torus)
        closed = [side % chip.wrap == 0 and side > 2 for side in self.shape]
        self._rings = closed if len(closed) < 3 or all(closed) else [False] * 3
        self._digits: dict[str, list[_Digit]] = {}
        free = list(self.shape)
        for axis in reversed(axes):
            sides, after = _sides_for(gcd(axis.size, prod(free)), free), 1
            self._digits[axis.name] = []
            for prime in prime_factors(axis.size):
                side = max((s for s in sides if free[s] % prime == 0), key=free.__getitem__, default=None)
                spacing = 1 if side is None else self.shape[side] // free[side]
                self._digits[axis.name].append(_Digit(after, prime, side, spacing))
                after *= prime
                if side is not None:
                    free[side] //= prime

    def spread(self, group: Axes) -> Spread:
        digits = [
            digit
            for axis in group
            for digit in self._digits[axis.name]
            if axis.after <= digit.after < axis.after * axis.size
        ]
        runs = []
        for side, size in enumerate(self.shape):
            if along := [digit for digit in digits if digit.side == side]:
                length, spacing = prod(d.size for d in along), min(d.spacing for d in along)
                runs.append(Run(length, spacing, self._rings[side] and length * spacing == size))
        return Spread(tuple(runs), prod(digit.size for digit in digits if digit.side is None))


@functools.lru_cache(maxsize=256)
def domain_shape(devices: int, most: int, pod: Shape) -> Shape:
    """The largest equal share of `devices` that one domain holds, as near a cube as can be."""
    for size in reversed([size for size in divisors(devices) if size <= most]):
        if shapes := list(_boxes(size, sorted(pod) or [most])):
            return min(shapes, key=lambda shape: (sum(shape), shape))
    raise AssertionError("one chip always fits")


def _boxes(size: int, limits: Sequence[int]) -> Iterator[Shape]:
    if not limits:
        yield from [()] * (size == 1)
        return
    for side in divisors(size):
        if side <= limits[0]:
            yield from ((side, *rest) for rest in _boxes(size // side, limits[1:]))


def _sides_for(size: int, free: Sequence[int]) -> Sequence[int]:
    """As many whole sides as make exactly `size`; failing that, a part of every side."""
    sides = range(len(free))
    choices = (chosen for count in reversed(sides) for chosen in itertools.combinations(sides, count + 1))
    return next((chosen for chosen in choices if prod(free[side] for side in chosen) == size), sides)


def prime_factors(number: int) -> Iterator[int]:
    for divisor in divisors(number)[1:]:
        while number % divisor == 0:
            number //= divisor
            yield divisor
