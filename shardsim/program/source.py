"""The line of the user's code that an op came from."""

import functools
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import jax

_INTERNAL = (str(Path(jax.__file__).parent) + os.sep, str(Path(__file__).parents[1]) + os.sep, "<frozen")
_MODELS = str(Path(__file__).parents[1] / "models") + os.sep
_INSTALLED = (_MODELS, *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))
# Frames beyond these belong to whoever first traced a cached function, not to this call of it.
_TRACING_STARTS = ("trace_to_jaxpr", "trace_to_jaxpr_dynamic", "trace_to_jaxpr_nocache")


class Source(str):
    """Reads as `train.py:12`, and has the full `.file`, the `.line` and the `.function`."""

    file: str
    line: int
    function: str

    def __new__(cls, file: str = "", line: int = 0, function: str = "") -> "Source":
        self = super().__new__(cls, f"{_short_name(file)}:{line}" if file else "")
        self.file, self.line, self.function = file, line, function
        return self

    def __getnewargs__(self) -> tuple[str, int, str]:  # type: ignore[override]
        return self.file, self.line, self.function

    @staticmethod
    def of(function: Any) -> "Source":
        """Where a function is defined."""
        code = getattr(unwrapped(function), "__code__", None)
        return Source(code.co_filename, code.co_firstlineno, code.co_name) if code else Source()

    @staticmethod
    def of_caller() -> "Source":
        """The line outside shardsim that is running now."""
        frames = (frame for frame, _ in traceback.walk_stack(None))
        frame = next(frame for frame in frames if not frame.f_code.co_filename.startswith(_INTERNAL))
        return Source(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def unwrapped(function: Any) -> Any:
    """What is left without decorators and `functools.partial`."""
    while inner := getattr(function, "__wrapped__", None) or getattr(function, "func", None):
        function = inner
    return function


def _short_name(file: str) -> str:
    """A notebook's cells are files with made-up names, so they go by their prompts: `In[3]`."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell and shell.compile.format_code_name(file)
    return cell[1] if cell else os.path.basename(file)


class Origin:
    """An equation and the calls around it. Reading its traceback is slow, so that waits until asked."""

    __slots__ = ("_source", "caller", "equation")

    def __init__(self, equation: Any, caller: "Origin | None", source: Source | None = None) -> None:
        self.equation, self.caller, self._source = equation, caller, source

    def chain(self) -> Iterator["Origin"]:
        origin: Origin | None = self
        while origin is not None and origin.equation is not None:
            yield origin
            origin = origin.caller

    @property
    def source(self) -> Source:
        """The innermost line that is the user's own; failing that, a library's; else the function's."""
        if self._source is None:
            in_library = None
            for code, offset in (frame for origin in self.chain() for frame in origin._frames()):
                if not code.co_filename.startswith(_INSTALLED):
                    self._source = _source_at(code.co_filename, code, offset)
                    return self._source
                in_library = in_library or _source_at(code.co_filename, code, offset)
            self._source = in_library or (self.caller.source if self.caller else Source())
        return self._source

    @source.setter
    def source(self, source: Source) -> None:
        self._source = source

    @property
    def is_backward(self) -> bool:
        return any("transpose(" in str(origin.equation.source_info.name_stack) for origin in self.chain())

    def _frames(self) -> Iterator[tuple[CodeType, int]]:
        stack = self.equation.source_info.traceback
        for code, offset in zip(*stack.raw_frames()) if stack else ():
            if not code.co_filename.startswith(_INTERNAL) or code.co_filename.startswith(_MODELS):
                yield code, offset
            elif code.co_name in _TRACING_STARTS:
                return


@functools.lru_cache(maxsize=4096)
def _source_at(file: str, code: CodeType, offset: int) -> Source:
    """`file` is part of the key because equal code in two files compares equal."""
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return Source(file, line or code.co_firstlineno, code.co_name)
