"""Every use of a JAX name that is not public. `tests/test_devices.py` notices if one changes."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from jax._src import config
from jaxlib import xla_client


def new_cpu_devices(count: int) -> Sequence[Any]:
    """A second CPU client: unlike JAX's own setting, it can be made after JAX has started."""
    return xla_client.make_cpu_client(num_devices=count).devices()


def nothing_cached() -> AbstractContextManager[Any]:
    """Keeps this thread's compiles out of the user's persistent cache."""
    return config.persistent_cache_min_compile_time_secs(math.inf)
