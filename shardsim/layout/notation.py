"""The text form of tensors and meshes: `f32[64/y,48]{sum:x}` and `x=2,y=3`."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from shardsim.errors import ShardingError
from shardsim.layout.axes import Axis, Shape
from shardsim.layout.dtypes import DType, short_name

AxisRef = Axis | str | int
"""An axis, or before there is a mesh to look it up in, its name or index."""

_PLAIN = r"[^\W\d][\w.-]*"
_NAME = rf'(?:{_PLAIN}|"(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{{4}})+")'
_AXIS = rf"(?:#\d+|{_NAME}(?::\(\d+\)\d+)?)"
_DIM = rf"\d+(?:\s*/\s*{_AXIS})*"
_DIMS = rf"\s*(?:{_DIM}(?:\s*,\s*{_DIM})*\s*(?:,\s*)?)?"
_OWED = rf"\{{\s*(?P<reduction>\w+)\s*:\s*(?P<owed>{_AXIS}(?:\s*,\s*{_AXIS})*)\s*\}}"
_TENSOR = re.compile(rf"(?:(?P<dtype>\w*)\s*\[(?P<dims>{_DIMS})\]|(?P<bare>(?=\d){_DIMS}))\s*(?:{_OWED})?")


class Parsed(NamedTuple):
    shape: Shape
    layout: tuple[tuple[AxisRef, ...], ...]
    dtype: str
    partial: tuple[AxisRef, ...]
    reduction: str


def format_tensor(
    shape: Shape,
    layout: Sequence[Sequence[AxisRef]],
    dtype: DType,
    partial: Sequence[AxisRef] = (),
    reduction: str | None = None,
) -> str:
    dims = ",".join("/".join([str(size), *map(format_axis, axes)]) for size, axes in zip(shape, layout))
    owed = f"{{{reduction}:{','.join(map(format_axis, partial))}}}" if partial else ""
    return f"{short_name(dtype)}[{dims}]{owed}"


def format_axis(axis: AxisRef) -> str:
    if isinstance(axis, int):
        return f"#{axis}"
    if isinstance(axis, Axis):
        return str(axis._replace(name=format_axis(axis.name)))
    return axis if re.fullmatch(_PLAIN, axis) else json.dumps(axis)


def parse_tensor(text: str) -> Parsed:
    match = _TENSOR.fullmatch(text.strip())
    if not match:
        raise ShardingError(
            f"Cannot read {text!r} as a tensor. Write each size with the mesh axes that split it, "
            "as in f32[64/x,32], 64/x/y,32 or f32[64,48/y]{sum:x}."
        )
    dims = [dim.partition("/") for dim in re.findall(_DIM, match["dims"] or match["bare"] or "")]
    return Parsed(
        tuple(int(size) for size, _, _ in dims),
        tuple(_parse_axes(axes) for _, _, axes in dims),
        match["dtype"] or "float32",
        _parse_axes(match["owed"] or ""),
        match["reduction"] or "sum",
    )


def _parse_axes(text: str) -> tuple[AxisRef, ...]:
    return tuple(map(_parse_axis, re.findall(_AXIS, text)))


def _parse_axis(text: str) -> AxisRef:
    if text.startswith("#"):
        return int(text[1:])
    if part := re.fullmatch(rf"({_NAME}):\((\d+)\)(\d+)", text):
        # How much of the axis comes after the part is known only once it is bound to a mesh.
        return Axis(str(_parse_axis(part[1])), int(part[3]), int(part[2]), after=0)
    return json.loads(text, strict=False) if text.startswith('"') else text


def parse_mesh(text: str, names: Sequence[str] = "xyzw") -> dict[str, int]:
    """Reads `x=2,y=3`, or sizes alone (`2x3`, `2,3`), which take `names` in order."""
    sizes = re.split(r"\s*[xX\u00d7*,]\s*", text.strip())
    if all(size.isdecimal() for size in sizes) and len(sizes) <= len(names):
        return dict(zip(names, map(int, sizes)))
    pair = rf"({_PLAIN})\s*[=:]\s*(\d+)"
    pairs = re.findall(pair, text)
    if not re.fullmatch(rf"\s*(?:{pair}(?:[\s,]+|$))+", text):
        raise ShardingError(f"Cannot read {text!r} as a mesh. Write data=8,model=4, or sizes alone: 2x3.")
    if len(dict(pairs)) < len(pairs):
        raise ShardingError(f"Mesh {text!r} names an axis twice; give each axis its own name.")
    return {name: int(size) for name, size in pairs}
