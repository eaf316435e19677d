"""Tells weights and gradients from activations, by where they stand among the matrix products."""

from shardsim.cost.flops import is_heavy
from shardsim.program.graph import Program, Value
from shardsim.rules.op import Op


@Program.derives
def computed_values(program: Program) -> set[Value]:
    """Those that wait for a matrix product. The others can be fetched ahead of need."""
    waiting: set[Value] = set()
    for node in program.nodes:
        if is_heavy(node.op) or node.regions or not waiting.isdisjoint(node.inputs):
            waiting.update(node.outputs)
        for region in node.regions:
            waiting.update(value for value in region.parameters if program.types[value].shape)
    return waiting


@Program.derives
def awaited_values(program: Program) -> set[Value]:
    """Those that a matrix product waits for. The others can be sent while the work goes on."""
    awaited: set[Value] = set()
    controls = [node for node in program.nodes if node.regions]
    handovers = [
        (result, receiver)
        for node in controls
        for region in (node.regions if node.op.name == "cond" else node.regions[1:])
        for result, receiver in zip(region.results, region.parameters or node.outputs)
    ]
    while True:
        for node in reversed(program.nodes):
            if is_heavy(node.op) or not awaited.isdisjoint(node.outputs):
                awaited.update(node.inputs)
        passed = {result for result, receiver in handovers if receiver in awaited}
        if passed <= awaited:
            return awaited
        awaited |= passed


@Program.derives
def stages_of(program: Program) -> list[int]:
    """For each node, the most reductions on a path to its results. Those of one stage are independent."""
    of_value, of_node = [0] * len(program.types), []
    for node in program.nodes:
        stage = max([of_value[value] for value in node.inputs], default=0) + is_reduction(node.op)
        if node.regions:  # whatever follows a loop or a branch waits for all of it
            stage += sum(1 for region in node.regions for _ in region.walk())
        of_node.append(stage)
        for value in node.outputs:
            of_value[value] = stage
    return of_node


def is_reduction(op: Op) -> bool:
    return bool(op.rule and op.rule.reduced)
