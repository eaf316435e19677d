"""Every use of a JAX name that is not public. `tests/test_devices.py` notices if one changes."""

from collections.abc import Sequence
from typing import Any

from jaxlib import xla_client


def new_cpu_devices(count: int) -> Sequence[Any]:
    """A second CPU client: unlike JAX's own setting, it can be made after JAX has started."""
    return xla_client.make_cpu_client(num_devices=count).devices()
