"""Refuses a run that this host's memory cannot hold, before anything is allocated."""

import os
import sys

from shardsim.errors import DeviceError
from shardsim.words import format_bytes

if sys.platform != "win32":
    import resource


def require_memory(per_device: int, devices: int) -> None:
    """CPU devices share their host's memory, and each keeps its own copy of what is replicated."""
    if sys.platform == "win32":  # which does not overcommit, so XLA reports the failed allocation itself
        return
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cap, _ = resource.getrlimit(resource.RLIMIT_AS)
    most = installed if cap == resource.RLIM_INFINITY else min(installed, cap)
    if per_device * devices > most:
        raise DeviceError(
            f"Running this takes {format_bytes(per_device)} on each of {devices:,} CPU devices, and this "
            f"process can have {format_bytes(most)} in all. Use smaller arrays or fewer devices; "
            "check(plan, compare_values=False) runs nothing."
        )
