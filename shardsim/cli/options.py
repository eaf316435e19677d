"""What the commands share: meshes as typed, output, and progress."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.progress import Progress

from shardsim.errors import ShardsimError
from shardsim.files import require_writable, write_whole

_WIDTH_WHEN_PIPED = 140


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print everything as JSON")


def add_html_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", metavar="FILE", type=output_file, help="also write one self-contained page")


def output_file(text: str) -> str:
    try:
        require_writable(text)
    except ShardsimError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def write_page(path: str | None, subject: Any, **options: Any) -> None:
    """Does what `--html` asks, if it was given."""
    if path is not None:
        from shardsim.views.show import page_of

        write_whole(path, page_of(subject, **options))


def read_mesh(text: str, names: Sequence[str] = "xyzw") -> dict[str, int]:
    """Sizes alone, as in `2x3`, take `names` in order."""
    from shardsim.layout.notation import parse_mesh

    return parse_mesh(text, names)


def console(stderr: bool = False) -> Console:
    is_sized = (sys.stderr if stderr else sys.stdout).isatty() or "COLUMNS" in os.environ
    return Console(stderr=stderr, highlight=False, width=None if is_sized else _WIDTH_WHEN_PIPED)


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2))


@contextlib.contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Gives a function that advances a bar. The bar shows on a terminal's stderr only, and then vanishes."""
    with Progress(console=console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(description, total=total)
        yield lambda done: bar.advance(task, done)
