"""Predicts how XLA will shard a JAX program, without compiling it, and proves the answer."""

import sys

import lazy_loader

__version__ = "0.1.0"
# Lazy, so that `shardsim --help` and pytest need no JAX, and a prediction no solver.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

if "jax" in sys.modules:  # then putting off the core spares nothing, and only delays the first answer
    __getattr__("predict")
