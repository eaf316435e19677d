"""Predicts how XLA will shard a JAX program, without compiling it, and proves the answer."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardsim.api import *  # noqa: F403

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Loads the interface on first use, so that `shardsim --help` and pytest need not import JAX."""
    if name in ("models", "testing"):
        return importlib.import_module(f"shardsim.{name}")
    if name == "__all__" or not name.startswith("_"):
        api = importlib.import_module("shardsim.api")
        globals().update({public: getattr(api, public) for public in api.__all__}, __all__=api.__all__)
    if name not in globals():
        raise AttributeError(f"module 'shardsim' has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "__version__"]
