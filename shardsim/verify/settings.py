"""The JAX settings under which comparisons are made. They hold for this thread, and only meanwhile."""

import contextlib
from collections.abc import Iterator

import jax

from shardsim.private import nothing_cached


@contextlib.contextmanager
def comparing(x64: bool) -> Iterator[None]:
    """Test suites often turn on JAX's guards. Those are meant for their own code, and would stop ours."""
    with (
        jax.enable_x64(x64),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
        nothing_cached(),
    ):
        yield
