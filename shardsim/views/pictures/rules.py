"""A counterexample to a sharding rule: what the rule claims, beside what really comes out."""

from shardsim.planning.step import Tensors
from shardsim.verify.rule_check import Counterexample
from shardsim.views.pictures.checks import marked
from shardsim.views.pictures.devices import draw_mesh
from shardsim.views.pictures.drawing import Drawing, Picture, beside, label, note, paragraph, stacked
from shardsim.views.pictures.tensors import draw_tensor, legend


def counterexample_picture(found: Counterexample) -> Picture:
    def column(title: str, tensors: Tensors, is_wrong: bool = False) -> Drawing:
        drawn = stacked([note(title), *(draw_tensor(tensor.on(found.mesh)) for tensor in tensors)], 8)
        return marked(drawn, is_wrong) if tensors else Drawing()

    columns = [
        column("INPUTS", found.inputs) if found.inputs else column("GIVEN", found.given),
        column("✗ THE RULE SAYS", found.outputs, is_wrong=True),
        column("✓ REALLY", found.fix),
        marked(draw_mesh(found.mesh), False),
    ]
    tensors = [tensor.on(found.mesh) for tensor in (*found.inputs, *found.outputs, *found.fix)]
    parts = [
        label("Counterexample", "bold", 13),
        paragraph(found.cause, 110),
        beside(columns, 24),
        legend(tensors),
    ]
    return Picture(stacked(parts, 8), f"A counterexample: {found.cause}")
