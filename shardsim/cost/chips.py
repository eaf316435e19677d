"""Accelerators: their makers' peak figures, and the share of each that programs reach.

docs/cost.md credits the figures. `scripts/fit_chips.py` fits the efficiencies.
"""

import dataclasses
import math
import numbers
from dataclasses import dataclass
from typing import Any

from shardsim.errors import ShardsimError

FIGURES = ("flops", "memory", "memory_bandwidth", "link_bandwidth", "network_bandwidth")


@dataclass(frozen=True)
class Efficiency:
    """Shares of the peak figures, each above 0 and at most 1."""

    matmul: float = 0.75
    kernel: float = 0.65
    """Of `matmul`'s rate, for kernels that state their own FLOPs, such as fused attention."""
    memory: float = 0.8
    link: float = 0.8
    network: float = 0.8
    overlap: float = 0.75
    """How much of a collective's time is saved when it runs beside compute."""
    pipelining: float = 0.5
    """How much of an activation's collective can run beside a product, chunk by chunk."""

    def __post_init__(self) -> None:
        for name, share in vars(self).items():
            if isinstance(share, bool) or not isinstance(share, int | float) or not 0 < share <= 1:
                raise ShardsimError(f"Efficiency {name!r} is {share!r}; give a share above 0 and at most 1.")


@dataclass(frozen=True)
class Chip:
    """Rates are per second and per chip, and links are one way."""

    name: str
    flops: float
    """Dense, in bf16."""
    memory: float
    memory_bandwidth: float
    link_bandwidth: float
    """Of one link of a torus, or of all the chip's links into a switch."""
    network_bandwidth: float
    """Between nodes or slices."""
    domain: int
    """The most chips that the links join: a node, or a slice."""
    torus: tuple[int, ...] = ()
    """The shape of a whole pod. Without one, the chips of a node share a switch."""
    wrap: int = 1
    """A 2D torus closes the axes whose length is a multiple of this; a 3D one closes all or none."""
    tile: int = 128
    """The side of the matrix unit."""
    f32_speed: float = 1.0
    """Of a float32 product at default precision, relative to bf16."""
    hop_seconds: float = 1e-6
    network_seconds: float = 1e-5
    launch_seconds: float = 1e-6
    efficiency: Efficiency = Efficiency()

    def __post_init__(self) -> None:
        if isinstance(self.domain, bool) or not isinstance(self.domain, int) or self.domain < 1:
            raise ShardsimError(f"A node or slice of {self.domain!r} chips is impossible; give 1 or more.")
        for name in FIGURES:
            if not (isinstance(figure := getattr(self, name), numbers.Real) and float(figure) > 0):
                raise ShardsimError(
                    f"A chip's {name} is {figure!r}; give a positive number. For text with units, describe "
                    f"the chip: {{'like': 'h200', 'memory': '80GB'}}."
                )

    def replace(self, **changes: Any) -> "Chip":
        """For instance `chip.replace(domain=256)`, for slices of 256 chips."""
        return dataclasses.replace(self, **changes)


def _tpu(name: str, *figures: Any, torus: tuple[int, ...], **more: Any) -> Chip:
    more |= {"domain": math.prod(torus), "torus": torus, "wrap": 4 if len(torus) == 3 else 16}
    return Chip(name, *figures, **more)


def _gpu(name: str, *figures: Any, **more: Any) -> Chip:
    more |= {"domain": 8, "tile": 64, "f32_speed": 0.5, "launch_seconds": 3e-6}
    return Chip(name, *figures, **more)


TYPICAL_GPU, TYPICAL_TPU = Efficiency(), Efficiency(network=0.3, pipelining=0.9)
"""Where a fit starts from."""

_GIB = 2**30
_V4 = Efficiency(matmul=0.719, network=0.236, overlap=0.75, pipelining=0.9, memory=0.8)
_V5E = Efficiency(matmul=0.794, network=0.224, overlap=0.739, pipelining=0.9, memory=0.806)
_V5P = Efficiency(matmul=0.786, network=0.423, overlap=0.762, pipelining=0.923, memory=0.756)
_V6E = Efficiency(matmul=0.57, network=0.3, overlap=0.746, pipelining=0.9, memory=0.797)
_AMPERE = Efficiency(matmul=0.708, network=0.8, overlap=0.758, pipelining=0.499, memory=0.78)
_HOPPER = Efficiency(matmul=0.55, network=0.886, overlap=0.86, pipelining=0.495, memory=0.835)

CHIPS = {
    chip.name: chip
    for chip in (
        # FLOP/s, memory, its bandwidth, link bandwidth, network bandwidth
        _tpu("tpu-v4", 275e12, 32 * _GIB, 1230e9, 45e9, 6.25e9, torus=(16, 16, 16), efficiency=_V4),
        _tpu("tpu-v5e", 197e12, 16 * _GIB, 819e9, 45e9, 3.125e9, torus=(16, 16), efficiency=_V5E),
        _tpu("tpu-v5p", 459e12, 95 * _GIB, 2765e9, 90e9, 6.25e9, torus=(16, 20, 28), efficiency=_V5P),
        _tpu("tpu-v6e", 918e12, 32 * _GIB, 1638e9, 90e9, 12.5e9, torus=(16, 16), tile=256, efficiency=_V6E),
        _gpu("a100-80gb", 312e12, 80e9, 2000e9, 300e9, 25e9, efficiency=_AMPERE),
        _gpu("h100-sxm", 990e12, 80e9, 3350e9, 450e9, 50e9, efficiency=_HOPPER),
        # No run was at hand for these two, so they borrow the H100's efficiencies.
        _gpu("h200", 990e12, 141e9, 4800e9, 450e9, 50e9, efficiency=_HOPPER),
        _gpu("b200", 2250e12, 180e9, 8000e9, 900e9, 50e9, efficiency=_HOPPER),
    )
}
