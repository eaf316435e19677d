"""`verify_rule`: reads its arguments, and sets up the search."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

from shardsim.errors import ShapeError, ShardsimError, unknown
from shardsim.layout.dtypes import is_key
from shardsim.layout.mesh import Mesh, MeshLike
from shardsim.layout.tensor import Tensor
from shardsim.rules.named.registry import needs_x64
from shardsim.rules.notation import is_written_rule, parse_rule
from shardsim.rules.op import Kernel, Op, Type
from shardsim.verify.rule_check import subjects
from shardsim.verify.rule_check.blocks import DIVISIBLE
from shardsim.verify.rule_check.cases import Case, Cases, Draw, Types
from shardsim.verify.rule_check.misses import MOST_USES, Misses
from shardsim.verify.rule_check.report import RuleReport
from shardsim.verify.rule_check.rules import Factors, Form, Inference
from shardsim.verify.rule_check.search import Search
from shardsim.verify.rule_check.trial import Trial
from shardsim.verify.settings import comparing

MESHES = ("2", "3", "2x2", "2x3", "2x2x2")
MOST_LAYOUTS = 50_000
"""On one mesh, at one set of sizes."""
MOST_DEVICES = 32
UNEVEN = ("pad", "cut", "skip")


def verify_rule(
    fn: Callable[..., Any] | str,
    rule: Any,
    *inputs: Any,
    meshes: Sequence[MeshLike] | None = None,
    reverse: bool = False,
    uneven: str = "pad",
    partial_inputs: Sequence[str] = (),
    kernel: Kernel | None = None,
    resize: bool = True,
    find_missed: bool = True,
    draw: Draw | None = None,
    seed: int = 0,
    **attrs: Any,
) -> RuleReport:
    """Checks that, in each layout that `rule` allows, `fn` of the blocks gives the blocks of the result.

    Args:
        fn: A JAX or NumPy function of arrays, or the name of an op of `infer`. It is given `attrs`.
        rule: Factors, as in `"ik,kj->ij"` or a `custom_partitioning` function's `.sharding_rule`.
            Or a function from the inputs, as `Tensor`s, to the outputs'
            layouts or to a pair `(inputs, outputs)`. Or None, for shardsim's own rule and kernel.
        inputs: A shape, a `Tensor`, its text, or an array for each argument. Only types are read.
        meshes: By default 2, 3, 2x2, 2x3 and 2x2x2.
        reverse: The rule is called as `rule(*inputs, outputs=...)`, and gives the inputs' layouts.
        uneven: Blocks of uneven shards are padded (`pad`), `cut` short, or not tried (`skip`).
        partial_inputs: Inputs are also offered as partial results of these kinds: sum, max or min.
        kernel: `kernel(block, *blocks)` is the work on one device, where that is not `fn`.
        resize: Other sizes are tried besides the given ones: even, uneven and smaller.
        find_missed: Sound layouts that the rule does not offer are looked for.
        draw: `draw(rng, *shapes)` makes the inputs, for a function that needs special values.
    """
    given = _types(inputs)
    reductions = [partial_inputs] if isinstance(partial_inputs, str) else list(partial_inputs)
    if "mesh" in attrs:
        raise ShardsimError(
            "verify_rule takes meshes=[...]. If mesh= is for the function, use functools.partial."
        )
    _require_options(rule, fn, uneven, reductions, reverse)
    subject = subjects.of(fn, rule is None, attrs, reverse, reductions)
    with comparing(needs_x64([kind.dtype for kind in given])), jax.default_matmul_precision("highest"):
        cases = Cases(subject.function, given, resize, draw, seed)
        form = _form(rule, subject, cases, reverse, reductions)
        cases.require(subject.op_at if subject.is_named else None, cases.results_at, form.fits)
        op_at = _op_at(subject, kernel)
        if op_at and uneven == "cut":
            raise ShardsimError(
                "A kernel works on padded blocks. Leave out uneven='cut', or give a rule and no kernel."
            )
        report = RuleReport(subject.name)
        trial = Trial(subject.function, cases.is_jax, uneven != "cut", op_at, realigns=subject.is_named)
        misses = Misses(
            Trial(subject.function, cases.is_jax, is_padded=True), reductions, reverse, subject.unread
        )
        if find_missed and not misses.can_search(given):
            find_missed = False
            report.notes.append(
                f"No missed layouts were sought: an axis can split the inputs in over {MOST_USES:,} ways."
            )
        search = Search(cases, form, trial, misses if find_missed else None, even_only=uneven == "skip")
        search.run(report, _affordable(meshes, cases, form, report))
    return report


def _types(inputs: Sequence[Any]) -> Types:
    if not inputs:
        raise ShapeError(
            "Give the shape of each input after the rule: verify_rule(fn, rule, (8, 4), (4, 6))."
        )
    tensors = [x if hasattr(x, "shape") else Tensor(x) for x in inputs]
    for tensor in tensors:
        if is_key(tensor.dtype):
            raise ShardsimError(
                "An input is a random key. Pass its data, as u32[...,2], and wrap that inside."
            )
        if 0 in tensor.shape:
            raise ShapeError(
                f"An input of shape {list(tensor.shape)} is empty, and shows nothing. Give larger sizes."
            )
    return tuple(Type(tuple(tensor.shape), tensor.dtype) for tensor in tensors)


def _require_options(rule: Any, fn: Any, uneven: str, reductions: Sequence[str], reverse: bool) -> None:
    if not (rule is None or is_written_rule(rule) or callable(rule)):
        raise ShardsimError(
            f"{rule!r} is not a rule. After the function, pass factors such as 'ik,kj->ij', a function "
            "from layouts to layouts, or None for shardsim's own rule; then the shapes."
        )
    if uneven not in UNEVEN:
        raise ShardsimError(unknown("treatment of uneven shards", uneven, UNEVEN))
    for kind in set(reductions) - set(DIVISIBLE):
        raise ShardsimError(unknown("kind of partial input", kind, DIVISIBLE))
    if (reverse or reductions) and not (callable(rule) or (rule is None and isinstance(fn, str))):
        raise ShardsimError("Factors have no direction and take no partial inputs; leave out those options.")


def _form(
    rule: Any, subject: subjects.Subject, cases: Cases, reverse: bool, reductions: Sequence[str]
) -> Form:
    if rule is None:
        assert subject.own_rule
        return subject.own_rule
    if is_written_rule(rule):
        return Factors(
            lambda types: parse_rule(
                rule, *([x.shape for x in side] for side in (types, cases.results_at(types)))
            )
        )
    try:
        inspect.signature(rule).bind(*cases.given, **({"outputs": ()} if reverse else {}))
    except TypeError as error:
        call = "rule(*inputs, outputs=...)" if reverse else "rule(*inputs)"
        raise ShardsimError(
            f"The rule cannot be called as {call}: {error}. Give it one parameter for each."
        ) from None
    except ValueError:  # written in C, with no signature to look at
        pass
    return Inference(rule, reverse, reductions)


def _op_at(subject: subjects.Subject, kernel: Kernel | None) -> Callable[[Case], Op] | None:
    if kernel:
        return lambda case: Op(subject.name, subject.attrs, case.operands, case.results, kernel=kernel)
    own = subject.op_at
    return own and (lambda case: own(case.operands))


def _affordable(meshes: Any, cases: Cases, form: Form, report: RuleReport) -> list[Mesh]:
    """Smallest first. A default mesh with too many layouts is left out; one asked for is refused."""
    listed = MESHES if meshes is None else meshes if isinstance(meshes, tuple | list) else [meshes]
    read = list(map(Mesh.of, listed))
    if not read or not all(1 < mesh.size <= MOST_DEVICES and len(mesh.spanning_axes) <= 3 for mesh in read):
        raise ShardsimError(
            f"Give meshes of one to three axes and 2 to {MOST_DEVICES} devices, as in meshes=['2', '2x3']."
        )
    kept = []
    for mesh in sorted(read, key=lambda mesh: (len(mesh.spanning_axes), mesh.size)):
        count = form.count(cases.given, cases.results_at(cases.given), mesh)
        excess = f"{mesh} has {count:,} layouts, and the limit is {MOST_LAYOUTS:,}."
        if count <= MOST_LAYOUTS:
            kept.append(Mesh(mesh.shape))
        elif meshes is None and kept:
            report.notes.append(f"Not tried: mesh {excess}")
        else:
            raise ShardsimError(f"Mesh {excess} Use fewer mesh axes, or inputs of lower rank.")
    return kept
