"""The rules and kernels of JAX's primitives, by primitive name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax

from shardsim.rules.op import Block, Family, Kernel, Op
from shardsim.rules.rule import Rule, parse_rule

RuleMaker = Callable[[Op], Rule | None]
Function = TypeVar("Function", bound=Callable[..., Any])

JAX_VERSION = jax.__version_info__
"""XLA ships with JAX, so this also says which partitioner a prediction must follow."""


@dataclass(frozen=True)
class _Entry:
    make: RuleMaker
    family: Family


_BUILT_IN: dict[str, _Entry] = {}
_KERNELS: dict[str, Kernel] = {}
_USERS: dict[str, str | Callable[[Op], str | Rule]] = {}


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


def register_rule(primitive: Any, rule: str | Callable[[Op], str | Rule]) -> None:
    """Tells `predict` how a primitive may be split, in programs traced from now on.

    `primitive` is a primitive, its name, or the name of one FFI target or Pallas kernel. `rule` is
    text such as `"bi,ij->bj"`, or a function from the `Op` (its `.operands`, `.results` and
    `.params`) to such text.
    """
    _USERS[getattr(primitive, "name", primitive)] = rule


def has_rule(name: str) -> bool:
    return name in _BUILT_IN or name in _USERS


def describe(op: Op) -> Op:
    """Fills in a primitive's rule, family and kernel."""
    op.kernel = _KERNELS.get(op.name, _bind)
    label = _label(op)
    if given := _USERS.get(label) or _USERS.get(op.name):
        rule = given if isinstance(given, str) else given(op)
        if isinstance(rule, str):
            rule = parse_rule(rule, op.shapes[: len(op.operands)], op.shapes[len(op.operands) :])
        op.rule, op.family = rule, Family.BY_RULE
    elif entry := _BUILT_IN.get(op.name):
        op.family = entry.family
        op.rule = entry.make(op)
        if op.rule is None and op.family is not Family.COLLECTIVE:
            op.family = Family.REPLICATED
    elif any(op.shapes):
        op.doubt = f"{label} has no rule, so it is taken to run whole on every device; see register_rule"
    return op


def _label(op: Op) -> str:
    if op.name == "pallas_call":
        return op.params.get("name") or op.params["jaxpr"].debug_info.func_name
    return op.params["target_name"] if op.name == "ffi_call" else op.name


def _bind(block: Block, *operands: Any) -> Any:
    op = block.op
    if op.name == "ffi_call":
        return op.bind(*operands, result_avals=_resized(op.params["result_avals"], block))
    return op.bind(*operands)


def _resized(avals: Any, block: Block) -> tuple[Any, ...]:
    return tuple(jax.core.ShapedArray(shape, aval.dtype) for aval, shape in zip(avals, block.shapes))
