"""Makes one Ctrl-C enough to end a command."""

import _thread
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Python drops an interrupt that lands in a finaliser or in JAX's collector hook, so it is sent again."""
    usual = sys.unraisablehook

    def hook(dropped: Any) -> None:
        if dropped.exc_type is KeyboardInterrupt:
            threading.Timer(0.01, _thread.interrupt_main).start()
        else:
            usual(dropped)

    _load_jax()
    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = usual


def _load_jax() -> None:
    """An exception while its extensions load can crash them. With nothing to clean up yet, just die."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and "jax" not in sys.modules and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        import jax  # noqa: F401

        signal.signal(signal.SIGINT, signal.default_int_handler)
