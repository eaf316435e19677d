"""What each op does to dimensions, as einsum-like factors, and beside it the op's work on one block.

Importing this package fills both registries: named ops and JAX primitives.
"""

from shardsim.rules import contraction, elementwise, indexing, manual, named, reduction, shaping, windows

__all__ = ["contraction", "elementwise", "indexing", "manual", "named", "reduction", "shaping", "windows"]
