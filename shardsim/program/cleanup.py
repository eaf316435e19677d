"""What happens to a graph between lowering and propagation."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from shardsim.program.graph import Node, Region, Value
from shardsim.rules.op import Family


def remove_dead_nodes(body: Region, producers: Mapping[Value, Node], effects: Sequence[Node]) -> list[Node]:
    """Returns the live nodes depth first from the results, which is the order that Shardy sees."""
    live: set[Node] = set()
    order: list[Node] = []
    roots = [*(producers[value] for value in body.results), *effects]
    stack: list[tuple[Node | None, Iterator[Node | None]]] = [(None, iter(roots))]
    while stack:
        node, waiting = stack[-1]
        for needed in waiting:
            if needed is not None and needed not in live:
                live.add(needed)
                stack.append((needed, map(producers.get, _needs(needed))))
                break
        else:
            stack.pop()
            order += [node] if node else []
    for region in [body, *(region for node in order for region in node.regions)]:
        region.nodes = [node for node in region.nodes if node in live]
    return order


def _needs(node: Node) -> Sequence[Value]:
    if not node.regions:
        return node.inputs
    results = [value for region in node.regions for value in region.results]
    return [*node.op.params["captured"], *node.inputs, *results]


def redirect_to_constraints(body: Region, producers: Mapping[Value, Node], arguments: set[Value]) -> None:
    """Makes a value's other users read its constraint instead, in the two cases where Shardy does."""
    users: defaultdict[Value, list[Node]] = defaultdict(list)
    for node in body.walk():
        for value in node.inputs:
            users[value].append(node)
    for region in [body, *(region for node in body.walk() for region in node.regions)]:
        for head in [node for node in region.nodes if node.op.family is Family.CONSTRAINT]:
            (value,) = head.inputs
            others = [user for user in users[value] if user is not head]
            if not others or value in arguments or any(map(_is_constraint, others)):
                continue
            producer = producers.get(value)
            is_local = value in region.parameters or (producer is not None and producer.scope is head.scope)
            if is_local and _is_carried(producer) and not head.op.params["pin"].open:
                region.nodes.remove(head)
                region.nodes.insert(region.nodes.index(producer) + 1 if producer else 0, head)
                _redirect(others, value, head)
            elif (tail := _end_of_chain(head, users)) is not head and tail.scope is head.scope:
                _redirect([user for user in others if _follows(user, tail)], value, tail)


def _follows(node: Node, earlier: Node) -> bool:
    """Values are numbered as they are made. The function's own results are left alone."""
    return node.scope is earlier.scope and node.op.name != "output" and node.outputs > earlier.outputs


def _is_constraint(node: Node) -> bool:
    return node.op.family is Family.CONSTRAINT


def _is_carried(producer: Node | None) -> bool:
    return producer is None or producer.op.family in (Family.HANDOVER, Family.CONTROL)


def _end_of_chain(node: Node, users: Mapping[Value, list[Node]]) -> Node:
    while len(following := users[node.outputs[0]]) == 1 and _is_constraint(following[0]):
        node = following[0]
    return node


def _redirect(users: Sequence[Node], value: Value, constraint: Node) -> None:
    for user in users:
        user.inputs = tuple(constraint.outputs[0] if used == value else used for used in user.inputs)
