"""The registry of named ops, and the checks on how one is called."""

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from shardsim.errors import ShapeError, ShardsimError, unknown
from shardsim.layout.axes import Shape
from shardsim.layout.dtypes import DType, short_name
from shardsim.rules.op import Block, Family, Kernel, Op, Type
from shardsim.rules.opaque import name_of
from shardsim.rules.registry import Function, require_rule, users_rule
from shardsim.rules.rule import Rule

Attrs = Mapping[str, Any]


@dataclass(eq=False)
class NamedOp:
    """`function` takes arrays, then attributes by keyword. `rule` takes their shapes and the same."""

    name: str
    function: Callable[..., Any]
    rule: Callable[..., Rule]
    kernel: Kernel | None = None
    """Its work on one block, if that is not just `function`."""
    shape_only: Mapping[int, int] = field(default_factory=dict)
    """Operands whose values are not read, each with the result that takes its shape."""
    refit: Callable[[Attrs, Sequence[Shape]], Attrs] | None = None
    """The attributes that give these result shapes, for ops whose attributes hold sizes."""
    _dtypes: dict[object, list[DType]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        parameters = inspect.signature(self.function).parameters.values()
        self.operand_names = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        self.is_variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        self.defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}

    def apply(self, *arrays: Any, **attrs: Any) -> tuple[Any, ...]:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):  # as NumPy means it
            results = self.function(*arrays, **attrs)
        return tuple(results) if isinstance(results, tuple | list) else (results,)

    def call(self, operands: tuple[Type, ...], given: Attrs) -> Op:
        """Checks one use of this op, and works out its rule and result types."""
        if len(operands) != len(self.operand_names) and not (self.is_variadic and operands):
            wanted = (
                "at least 1"
                if self.is_variadic
                else f"{len(self.operand_names)} ({', '.join(self.operand_names)})"
            )
            raise ShapeError(f"{self.name} was given {len(operands)} tensors, but takes {wanted}.")
        attrs = self._attributes(given)
        shapes = [operand.shape for operand in operands]
        try:
            rule = self.rule(*shapes, **attrs)
        except ShapeError as error:
            raise ShapeError(f"{self.name} of {', '.join(map(str, map(list, shapes)))}: {error}") from None
        dtypes = self._result_dtypes(operands, attrs, rule)
        results = tuple([Type(rule.shape_of(dims), dtype) for dims, dtype in zip(rule.results, dtypes)])
        return Op(self.name, attrs, operands, results, Family.BY_RULE, rule, self._run_block, self)

    def _run_block(self, block: Block, *operands: Any) -> Any:
        return self.kernel(block, *operands) if self.kernel else self.apply(*operands, **block.op.params)

    def _attributes(self, given: Attrs) -> Attrs:
        for name, value in given.items():
            if name not in self.defaults:
                raise ShardsimError(unknown(f"{self.name} attribute", name, self.defaults))
            default = self.defaults[name]
            if isinstance(default, bool) and value not in (True, False):
                raise ShardsimError(f"{self.name}'s {name} is {value!r}; give True or False.")
            if isinstance(default, float) and not isinstance(value, numbers.Real):
                raise ShardsimError(f"{self.name}'s {name} is {value!r}; give a number.")
        attrs = {**self.defaults, **given}
        for name, value in attrs.items():
            if value is inspect.Parameter.empty:
                raise ShardsimError(f"{self.name} needs the attribute {name!r}; pass {name}=... too.")
        return attrs

    def _result_dtypes(self, operands: tuple[Type, ...], attrs: Attrs, rule: Rule) -> list[DType]:
        """JAX is asked once per combination of dtypes and scales, since shapes do not matter."""
        dtypes = [operand.dtype for operand in operands]
        key = (len(rule.results), *dtypes, *[value for value in attrs.values() if isinstance(value, float)])
        if key not in self._dtypes:
            abstract = [jax.ShapeDtypeStruct(*operand) for operand in operands]
            try:
                with jax.enable_x64(needs_x64(dtypes)):
                    results = jax.eval_shape(functools.partial(self.apply, **attrs), *abstract)
            except ShardsimError:
                raise
            except (TypeError, ValueError) as error:
                names = ", ".join(map(short_name, dtypes))
                raise ShardsimError(f"{self.name} cannot take {names}: {error}") from None
            made, promised = [y.shape for y in results], list(map(rule.shape_of, rule.results))
            if made != promised:
                raise ShapeError(
                    f"{self.name} returns shapes {made}, and its rule {rule} says {promised}. Correct it."
                )
            self._dtypes[key] = [result.dtype for result in results]
        return self._dtypes[key]


NAMED_OPS: dict[str, NamedOp] = {}


def named_op(name: str) -> NamedOp:
    try:
        return NAMED_OPS[name]
    except (KeyError, TypeError):
        raise ShardsimError(unknown("op", name, sorted(NAMED_OPS))) from None


def register_op(
    rule: str | Callable[..., Rule | str], *, name: str | None = None, **options: Any
) -> Callable[[Function], Function]:
    """Adds the decorated JAX function to the ops that `infer`, `Graph` and `shardsim check` know.

    `rule` is text such as `"bi,i->b"`, or a function from the operands' shapes and the attributes
    to such text or to a `Rule`. Attributes are the function's keyword-only parameters.
    """
    require_rule(rule)

    def make(*shapes: Shape, **attrs: Any) -> Rule:
        return users_rule(rule(*shapes, **attrs) if callable(rule) else rule, shapes)

    def register(function: Function, *_: Any) -> Function:
        if not callable(function):
            raise ShardsimError("register_op takes the rule first, as in @register_op('bi,i->b').")
        op = NamedOp(name or name_of(function) or repr(function), function, make, **options)
        NAMED_OPS[op.name] = op
        return function

    return register


def needs_x64(dtypes: Sequence[DType]) -> bool:
    """Without x64, JAX silently cuts such values to 32 bits."""
    return any(str(dtype) in ("float64", "int64", "uint64", "complex128") for dtype in dtypes)


def dimension(axis: Any, rank: int, name: str = "axis") -> int:
    """`axis` counted from the front."""
    if isinstance(axis, bool) or not hasattr(axis, "__index__") or not -rank <= axis < rank:
        valid = f"give a whole number from {-rank} to {rank - 1}" if rank else "a scalar has no dimensions"
        raise ShapeError(f"{name} {axis!r} is not one of the {rank} dimensions; {valid}.")
    return int(axis) % rank


def whole_numbers(values: Any, name: str) -> list[int]:
    listed = values if isinstance(values, tuple | list | range) else [values]
    if not all(hasattr(value, "__index__") for value in listed):
        raise ShapeError(f"{name} is {values!r}; give a list of whole numbers.")
    return [int(value) for value in listed]
