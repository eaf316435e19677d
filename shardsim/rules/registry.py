"""The rules and kernels of JAX's primitives, by primitive name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax

from shardsim.errors import ShardsimError
from shardsim.layout.axes import Shape
from shardsim.rules import opaque
from shardsim.rules.notation import is_written_rule, parse_rule, readings
from shardsim.rules.op import Block, Family, Kernel, Op
from shardsim.rules.rule import Rule

RuleMaker = Callable[[Op], Rule | None]
Function = TypeVar("Function", bound=Callable[..., Any])

JAX_VERSION = jax.__version_info__
"""XLA ships with JAX, so this also says which partitioner a prediction must follow."""


@dataclass(frozen=True)
class _Entry:
    make: RuleMaker
    family: Family


_BUILT_IN: dict[str, _Entry] = {}
_KERNELS: dict[str, Kernel] = {
    "ffi_call": opaque.call_foreign,
    **dict.fromkeys(opaque.TRACED_WHOLE, opaque.call_whole),
}
_USERS: dict[str, Any] = {}
"""By name. A function's has `()` after it, so that a kernel called `add` leaves the primitive alone."""


def rule_for(*names: str, family: Family) -> Callable[[Function], Function]:
    def register(make: Function) -> Function:
        _BUILT_IN.update(dict.fromkeys(names, _Entry(make, family)))
        return make

    return register


def kernel_for(*names: str) -> Callable[[Function], Function]:
    """Only primitives whose parameters speak of global shapes or positions need one."""

    def register(kernel: Function) -> Function:
        _KERNELS.update(dict.fromkeys(names, kernel))
        return kernel

    return register


def register_rule(primitive: Any, rule: Any) -> None:
    """Tells `predict` how a primitive may be split, in programs traced from now on.

    `primitive` is a primitive, a `custom_partitioning` function or a Pallas kernel, or the name of one of
    those or of an FFI target. `rule` is text such as `"bi,ij->bj"`, a `custom_partitioning` function's
    `.sharding_rule`, or a function from the `Op` (its `.operands`, `.results` and `.params`) to such text.
    """
    require_rule(rule)
    name = getattr(primitive, "name", primitive)
    if not isinstance(name, str) and not (name := opaque.name_of(primitive)):
        raise ShardsimError(f"{primitive!r} has no name. Pass a primitive, a kernel, or the name of one.")
    _USERS[f"{name}()" if callable(primitive) else name] = rule


def require_rule(rule: object) -> None:
    """Refuses a rule where it is written, rather than where it is first used."""
    if is_written_rule(rule):
        readings(rule)
    elif not callable(rule):
        raise ShardsimError(
            f"{rule!r} is not a rule. Pass text such as 'ik,kj->ij', or a function that gives it."
        )


def users_rule(made: Any, shapes: Sequence[Shape], results: Sequence[Shape] = ()) -> Rule:
    if isinstance(made, Rule):
        return made
    if not is_written_rule(made):
        raise ShardsimError(f"A rule's function returned {made!r}. Return text such as 'ik,kj->ij'.")
    return parse_rule(made, shapes, results)


def has_rule(name: str) -> bool:
    return name in _BUILT_IN or name in _USERS


def describe(op: Op) -> Op:
    """Fills in a primitive's rule, family and kernel."""
    op.kernel = _KERNELS.get(op.name, _bind)
    label = opaque.label_of(op)
    names = (f"{label}()", label, op.name) if op.name in opaque.TRACED_WHOLE else (label, op.name)
    if given := next(filter(None, map(_USERS.get, names)), None):
        shapes = op.shapes[: len(op.operands)], op.shapes[len(op.operands) :]
        op.rule, op.family = users_rule(given(op) if callable(given) else given, *shapes), Family.BY_RULE
    elif entry := _BUILT_IN.get(op.name):
        op.family = entry.family
        op.rule = entry.make(op)
        if op.rule is None and op.family is not Family.COLLECTIVE:
            op.family = Family.REPLICATED
    elif declared := opaque.declared_rule(op):
        op.rule = declared
        op.doubt = (
            f"{label} is taken to run whole on every device, since its partition function is not read; "
            "see register_rule"
        )
    elif any(op.shapes):
        op.doubt = f"{label} has no rule, so it is taken to run whole on every device; see register_rule"
    return op


def _bind(block: Block, *operands: Any) -> Any:
    return block.op.bind(*operands)
