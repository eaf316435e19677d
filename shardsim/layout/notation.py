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
_NUMBER = r"(?!0\d)\d{1,19}"  # a leading zero would let 1,024 pass for two sizes
_AXIS = rf"(?:#{_NUMBER}|{_NAME}(?::\({_NUMBER}\){_NUMBER})?)"
_DIM = rf"{_NUMBER}(?:\s*/\s*{_AXIS})*"
_DIMS = rf"\s*(?:{_DIM}(?:\s*,\s*{_DIM})*\s*(?:,\s*)?)?"
_OWED = rf"\{{\s*(?P<reduction>\w+)\s*:\s*(?P<owed>{_AXIS}(?:\s*,\s*{_AXIS})*)\s*\}}"
_TYPED = rf"(?P<dtype>[\w<>]*)\s*\[(?P<dims>{_DIMS})\]"
_TENSOR = re.compile(rf"(?:{_TYPED}|\((?P<tuple>{_DIMS})\)|(?P<bare>(?=\d){_DIMS}))\s*(?:{_OWED})?")
_SIZED_AXIS = rf"({_NAME}|'{_PLAIN}')\s*[=:]\s*({_NUMBER})"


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
            f"as in f32[64/x,32], 64/x/y,32 or f32[64,48/y]{{sum:x}}.{_about_separators(text)}"
        )
    listed = match["dims"] or match["tuple"] or match["bare"] or ""
    dims = [dim.partition("/") for dim in re.findall(_DIM, listed)]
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
        return Axis(_parse_name(part[1]), int(part[3]), int(part[2]), after=0)
    return _parse_name(text)


def _parse_name(text: str) -> str:
    return json.loads(text, strict=False) if text.startswith('"') else text.strip("'")


def parse_mesh(text: str, names: Sequence[str] = "xyzw") -> dict[str, int]:
    """Reads `x=2,y=3`, a printed dict, or sizes alone (`2x3`, `2,3`), which take `names` in order."""
    bare = re.sub(r"(?s)^(?:\((.*)\)|\[(.*)\]|\{(.*)\})$", r"\1\2\3", text.strip()).strip()
    sizes = re.split(r"\s*[xX\u00d7*,]\s*|\s+", bare.removesuffix(",").rstrip())
    if all(re.fullmatch(_NUMBER, size) for size in sizes):
        if len(sizes) > len(names):
            raise ShardingError(
                f"Mesh {text!r} has {len(sizes)} sizes, and there are names for {len(names)} "
                f"({', '.join(names)}). Name each axis, as in data=8,model=4."
            )
        return dict(zip(names, map(int, sizes)))
    if not re.fullmatch(rf"(?:{_SIZED_AXIS}(?:[\s,;]+|$))+", bare):
        raise ShardingError(
            f"Cannot read {text!r} as a mesh. Write data=8,model=4, or sizes alone: 2x3."
            f"{_about_separators(text)}"
        )
    pairs = [(_parse_name(name), int(size)) for name, size in re.findall(_SIZED_AXIS, bare)]
    if len(dict(pairs)) < len(pairs):
        raise ShardingError(f"Mesh {text!r} names an axis twice; give each axis its own name.")
    return dict(pairs)


def _about_separators(text: str) -> str:
    return " Leave out thousands separators." if re.search(r"\d[,._ ]0\d\d|=\d+,\d{3}", text) else ""
