"""What is under test: a function, its rule, and its work on one block if that is not the function."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from jax.extend.core import Primitive
from jax.sharding import PartitionSpec

from shardsim.errors import ShardsimError
from shardsim.layout.tensor import Tensor
from shardsim.planning.infer import infer
from shardsim.program.tracing import trace
from shardsim.rules.named import named_op
from shardsim.rules.op import Family, Op
from shardsim.rules.opaque import TRACED_WHOLE, name_of
from shardsim.rules.rule import Rule
from shardsim.verify.rule_check.cases import Types, abstract
from shardsim.verify.rule_check.rules import Factors, Form, Inference


@dataclasses.dataclass
class Subject:
    name: str
    function: Callable[..., Any]
    attrs: Mapping[str, Any]
    op_at: Callable[[Types], Op] | None = None
    """For ops that shardsim knows. Each brings its own rule and kernel."""
    own_rule: Form | None = None
    is_named: bool = False
    unread: Collection[int] = ()
    """Operands that give only their shapes."""


def of(
    fn: Any, has_own_rule: bool, attrs: Mapping[str, Any], in_reverse: bool, reductions: Sequence[str]
) -> Subject:
    if isinstance(fn, str):
        subject = _named(fn, attrs, in_reverse, reductions)
        return subject if has_own_rule else Subject(fn, subject.function, attrs)
    name, fn = (fn.name, fn.bind) if isinstance(fn, Primitive) else (name_of(fn), fn)
    if not callable(fn):
        raise ShardsimError(f"{fn!r} is not a function. Pass the function, then its rule, then shapes.")
    name, function = name or "the function", functools.partial(fn, **attrs)
    return _primitive(name, function) if has_own_rule else Subject(name, function, attrs)


def _named(name: str, attrs: Mapping[str, Any], in_reverse: bool, reductions: Sequence[str]) -> Subject:
    definition = named_op(name)
    unread = tuple(definition.shape_only)

    def strictly(*inputs: Tensor, outputs: Sequence[Tensor] | None = None) -> Any:
        assert inputs[0].mesh
        step = infer(name, *inputs, mesh=inputs[0].mesh, outputs=outputs, **attrs)
        # Else each layout of an operand that is never read would be one more answer to run.
        return [PartitionSpec() if i in unread else x for i, x in enumerate(step.inputs)], step.outputs

    op_at = functools.cache(lambda types: definition.call(types, attrs))
    function = functools.partial(definition.apply, **attrs)
    return Subject(
        name,
        function,
        attrs,
        op_at,
        Inference(strictly, in_reverse, reductions),
        is_named=True,
        unread=unread,
    )


def _primitive(name: str, function: Callable[..., Any]) -> Subject:
    """A function that binds one primitive stands for the rule that `predict` has for that."""

    @functools.cache
    def op_at(types: Types) -> Op:
        program = trace(function, *abstract(types), mesh={"x": 1})
        nodes = [node for node in program.nodes if node.op.name != "output"]
        if len(nodes) != 1 or nodes[0].inputs != program.body.parameters or nodes[0].op.rule is None:
            raise ShardsimError(
                f"With no rule given, {name} must pass its arguments, in order, to one primitive that has a "
                f"rule. It has these ops: {', '.join(node.op.name for node in nodes) or 'none'}. "
                "Pass a rule, such as 'ik,kj->ij', as the second argument."
            )
        op = nodes[0].op
        if op.name in TRACED_WHOLE:  # the real test is to trace it anew for each block
            return dataclasses.replace(op, kernel=lambda _, *blocks: function(*blocks))
        return op

    return Subject(name, function, {}, op_at, Factors(lambda types: _for_blocks(op_at(types))))


def _for_blocks(op: Op) -> Rule:
    """Shardy propagates along some factors that only a partitioner can split, with halos or a contest."""
    rule = op.rule
    assert rule
    kept = {factor for dims in rule.results for dim in dims for factor in dim}
    held = set(range(len(rule.sizes))) - kept - rule.reduced | rule.blocked
    if op.family is Family.ARG_REDUCE:
        held |= rule.reduced
    if op.family is Family.CONVOLUTION:
        specs = op.params["dimension_numbers"]
        held |= {f for dims, spec in zip(rule.operands, specs) for dim in spec[2:] for f in dims[dim]}
    return rule._replace(whole=rule.whole | held)
