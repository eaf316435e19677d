"""Lets any result show itself, in a notebook or a terminal, without importing the views until then."""

from typing import Any


class Shown:
    __slots__ = ()

    def _repr_html_(self) -> str | None:
        from shardsim.views.show import html_of

        return html_of(self)

    def __rich__(self) -> Any:
        from shardsim.views.show import text_of

        return text_of(self)
