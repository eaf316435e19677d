"""Draws the pictures of the README and the docs: python scripts/draw_readme_picture.py"""

from pathlib import Path

import shardsim as ss


def draw(folder: Path) -> None:
    ss.save(ss.infer("matmul", "48/y,32/x", "32,24", mesh={"x": 2, "y": 3}), folder / "step.svg")
    ss.save("f32[7/y,8]{sum:x}", folder / "tensor.svg", mesh={"x": 2, "y": 3, "z": 2})


if __name__ == "__main__":
    draw(Path(__file__).parents[1] / "docs" / "images")
