"""How each op computes once its tensors have layouts, as XLA's partitioner decides it."""

from shardsim.planning.partitioning import convolution, dot, lookup, moving, plain, reshape, windows
from shardsim.planning.partitioning.base import Partition, partition, with_hops

__all__ = [
    "Partition",
    "convolution",
    "dot",
    "lookup",
    "moving",
    "partition",
    "plain",
    "reshape",
    "windows",
    "with_hops",
]
