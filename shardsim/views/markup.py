"""The templates, and pictures as SVG. Whatever a template prints is escaped."""

import base64
import functools
import hashlib
import math
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from shardsim.layout.tensor import Tensor
from shardsim.views.pictures.drawing import Label, Picture, Shape, framed
from shardsim.views.text import plain
from shardsim.words import format_bytes, format_seconds, plural

_MARGIN = 12


def _printable(value: Any) -> Any:
    """Control codes and marks that reverse text are shown as escapes, as they are in the terminal."""
    is_safe = isinstance(value, Markup) or not isinstance(value, str) or value.isprintable()
    return value if is_safe else plain(value).plain


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("shardsim.views"),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(
        bytes=format_bytes,
        seconds=format_seconds,
        number="{:,}".format,
        percent="{:.0%}".format,
        plural=plural,
        svg=svg_of,
        digest=_digest,
        on=Tensor.on,
    )
    environment.globals["render"] = render
    return environment


def render(template: str, **context: Any) -> Markup:
    return Markup(_environment().get_template(template).render(context))


class Svg(NamedTuple):
    markup: Markup
    """To sit inside HTML, whose text colour it takes. It has no script, style sheet or id."""
    width: int
    description: str

    @property
    def file(self) -> str:
        """It brings its own background, so it is legible even where the theme is misreported."""
        opening, _, rest = self.markup.partition("\n")
        return str(render("file.svg", opening=opening, rest=rest))

    @property
    def data_uri(self) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(self.file.encode()).decode()


def svg_of(picture: Picture) -> Svg:
    drawing = framed(picture.drawing, _MARGIN)
    leaves, width = list(drawing.leaves()), math.ceil(drawing.width)
    markup = render(
        "picture.svg",
        width=width,
        height=math.ceil(drawing.height),
        description=picture.description,
        shapes=[leaf for leaf in leaves if isinstance(leaf[2], Shape)],
        labels=[leaf for leaf in leaves if isinstance(leaf[2], Label) and leaf[2].text],
    )
    return Svg(markup, width, picture.description)


def _digest(template: str) -> str:
    """The page's security policy lets only this one script run."""
    return "sha256-" + base64.b64encode(hashlib.sha256(render(template).encode()).digest()).decode()
