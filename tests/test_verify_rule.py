import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import PartitionSpec as P
from rule_cases import BEYOND_REACH, NAMED, PRIMITIVES

import shardsim as ss
from shardsim.rules import registry
from shardsim.rules.named import NAMED_OPS
from shardsim.rules.op import Type
from shardsim.verify.rule_check import interpreter, layouts


def row_max(x):
    return x.max(1)


def join(a, b):
    return jnp.concatenate([a, b])


def double(x):
    return 2 * x


def shown(tensors):
    return [str(tensor) for tensor in tensors]


def on_two(fn, rule, *inputs, **options):
    return ss.verify_rule(fn, rule, *inputs, meshes=["2"], **options)


def max_rule(reduction):
    def rule(x):
        rows, columns = x.dims_mapping
        return ss.Tensor(x.shape[:1], [rows], partial=[columns], reduction=reduction)

    return rule


def test_a_max_whose_partial_result_is_labelled_a_sum():
    report = ss.verify_rule(row_max, max_rule("sum"), (64, 32))
    found = report.counterexample
    assert not report.ok and not report
    assert (found.mesh.shape, shown(found.inputs)) == ({"x": 2}, ["f32[2,2/x]"])
    assert (shown(found.outputs), shown(found.fix)) == (["f32[2]{sum:x}"], ["f32[2]{max:x}"])
    assert "the sum over devices [0, 1] is" in repr(report)
    assert json.loads(json.dumps(report.to_dict()))["counterexample"]["fix"] == ["f32[2]{max:x}"]
    assert ss.verify_rule(row_max, max_rule("max"), (64, 32)).ok


def test_a_reverse_concat_that_leaves_the_output_sharded_over_replicated_inputs():
    def faulty(a, b, outputs):
        return [[-1, outputs[0].dims_mapping[1]]] * 2

    def mended(a, b, outputs):
        inputs = faulty(a, b, outputs)
        return inputs, inputs[0]

    found = ss.verify_rule(join, faulty, (4, 6), (3, 6), reverse=True).counterexample
    assert (shown(found.inputs), shown(found.outputs)) == (["f32[2,2]"] * 2, ["f32[4/x,2]"])
    assert "block of shape [4, 2], not [2, 2]" in found.cause
    assert ss.verify_rule(join, mended, (4, 6), (3, 6), reverse=True).ok


def test_a_fault_that_needs_two_axes():
    def keeps_an_axis_that_it_dropped(x, y):
        (i, _), (_, j) = x.spec, y.spec
        return (P(i, None), P(None, None if i else j)), P(i, j if j != i else None)

    found = ss.verify_rule(jnp.matmul, keeps_an_axis_that_it_dropped, (4, 3), (3, 2)).counterexample
    assert found.mesh.shape == {"x": 2, "y": 2}
    assert layouts.axes_used(found.given) == 2


def test_a_fault_that_needs_three_axes():
    def swaps_the_last_two(x):
        axes = [axis.name for axis in x.layout[0]]
        return P(tuple(axes[:1] + axes[:0:-1]))

    found = ss.verify_rule(double, swaps_the_last_two, (8,)).counterexample
    assert len(found.mesh.shape) == 3 and found.fix == found.inputs


def test_a_fault_that_needs_uneven_sizes():
    def total(x):
        return (x + 1).sum()

    report = ss.verify_rule(total, "i->", (12,))
    assert shown(report.counterexample.inputs) == ["f32[3/x]"]
    assert "padding is to blame" in repr(report)
    cut, skipped = (ss.verify_rule(total, "i->", (12,), uneven=how) for how in ("cut", "skip"))
    assert cut.ok and not all(claim.is_even for claim in cut.checked)
    assert skipped.ok and all(claim.is_even for claim in skipped.checked)


def test_blocks_cut_short_still_show_a_fault():
    assert not on_two(row_max, "ij->i", (3, 5), uneven="cut", resize=False).ok


def test_a_broadcast_dimension_that_is_left_split():
    report = on_two(jnp.add, lambda x, y: ((y, y), y), (1,), (4,))
    assert shown(report.counterexample.inputs) == ["f32[1/x]", "f32[2/x]"]


def test_a_factor_that_one_output_keeps_and_another_sums():
    def gradients(x):
        return 2 * x, x.sum(0)

    assert on_two(gradients, "bi->bi,i sum=b", (4, 6)).ok
    assert shown(on_two(gradients, "bi->bi,i", (4, 6)).counterexample.fix)[1] == "f32[2]{sum:x}"


def test_replicas_that_disagree():
    found = on_two(jnp.sum, lambda x: P(), (4,)).counterexample
    assert "device 0 has" in found.cause and shown(found.fix) == ["f32[]{sum:x}"]


def test_a_masks_huge_values_excuse_nothing():
    def masked(x):
        return np.where(x > 0, x.cumsum(), np.float32(-1e30))

    assert not on_two(masked, "i->i", (4,)).ok


def test_rounding_is_no_counterexample():
    assert on_two(jnp.matmul, "ik,kj->ij", "bf16[4,512]", "bf16[512,4]", resize=False, find_missed=False).ok


def test_any_is_not_mistaken_for_replicated():
    assert not on_two(np.any, lambda x: P(), "bool[64]").ok


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (lambda x: [x.dims_mapping[0]] * 2, "used twice"),
        (lambda x: {-1: [-1, -1]}[x.dims_mapping[0]], "raises KeyError"),
    ],
)
def test_a_rule_that_crashes_or_answers_nonsense(rule, cause):
    found = on_two(double, rule, (4, 6)).counterexample
    assert cause in found.cause and shown(found.given) == ["f32[2/x,2]"]


def test_a_rule_that_declines_everything_is_not_ok():
    report = on_two(double, lambda x: None, (4,))
    assert not report.ok and report.declined == report.tried > 0


def test_missed_layouts():
    assert not ss.verify_rule(jnp.matmul, "ik,kj->ij", (4, 3), (3, 2), meshes=["2", "2x3"]).missed
    report = ss.verify_rule(jnp.matmul, "ik,kj->ij whole=k", (4, 3), (3, 2), meshes=["2", "2x3"])
    assert report.ok and shown(report.missed) == ["f32[4,4/x], f32[4/x,4] -> f32[4,4]{sum:x} on x=2"]


def test_a_layout_missed_only_on_two_axes():
    report = ss.verify_rule(double, lambda x: x.dims_mapping, (8,))
    assert report.ok and shown(report.missed) == ["f32[4/x/y] -> f32[4/x/y] on x=2,y=2"]


def test_a_layout_that_holds_only_by_a_coincidence_of_sizes_is_not_missed():
    def pairs(x):
        return x[::2]

    assert on_two(pairs, "i->j whole=i,j", (8,)).missed
    assert not on_two(pairs, "i->j whole=i,j", (6,)).missed


def test_a_reverse_rule_misses_only_outputs():
    report = on_two(row_max, lambda x, outputs: (P(), P()), (4, 6), reverse=True)
    assert shown(report.missed) == ["f32[4/x,4] -> f32[4/x] on x=2"]


def test_partial_inputs():
    def relu(x):
        return jnp.maximum(x, 0)

    assert on_two(double, lambda x: x, (4,), partial_inputs=["sum", "max"]).ok
    assert on_two(relu, lambda x: x, (4,), partial_inputs=["max"]).ok
    assert on_two(relu, lambda x: x, (4,), partial_inputs=["sum"]).counterexample.inputs[0].partial == ("x",)
    assert shown(on_two(double, lambda x: (x.spec, x.spec), (4,), partial_inputs=["sum"]).missed) == [
        "f32[4]{sum:x} -> f32[4]{sum:x} on x=2"
    ]


def test_a_kernel_is_told_its_offset():
    def ramp(x):
        return x + np.arange(len(x), dtype=np.float32)

    assert not on_two(ramp, "i->i", (4,)).ok
    assert on_two(
        ramp, "i->i", (4,), kernel=lambda block, x: ramp(x) + block.offset(0, 0), find_missed=False
    ).ok


def test_numpy_functions_and_drawn_inputs():
    def rooted(x):
        return np.sqrt(x - 5).cumsum(1)

    def large(rng, shape):
        return [rng.uniform(6, 9, shape)]

    with pytest.raises(ss.ShapeError, match="NaN or infinity on every generated input"):
        on_two(rooted, "ij->ij", (4, 6))
    assert not on_two(rooted, "ij->ij", (4, 6), draw=large).ok
    assert on_two(rooted, "ij->ij whole=j", (4, 6), draw=large).ok


def test_custom_partitioning_and_its_notation():
    @custom_partitioning
    def product(x, w):
        return x @ w

    rule = "batch inner, inner out -> batch out"
    product.def_partition(partition=lambda *_: None, sharding_rule=rule)
    assert on_two(product, rule, (4, 3), (3, 2), resize=False, find_missed=False).ok


def test_a_pallas_kernel():
    def centre(x):
        def body(x_ref, out_ref):
            out_ref[...] = x_ref[...] - x_ref[...].max()

        return pallas.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)

    assert not on_two(centre, "i->i", (4,), resize=False, find_missed=False).ok


def test_sizes_that_trace_but_do_not_compile():
    fn, inputs = PRIMITIVES["select_and_scatter_add"]
    found = on_two(fn, lambda t, x: x, *inputs.split(), uneven="skip", find_missed=False).counterexample
    assert "the function raises" in found.cause and found.inputs[1].shape[1] == 4


def test_large_shapes_are_tried_small():
    report = on_two(jnp.matmul, "ik,kj->ij", (2**16, 2**15), (2**15, 2**14))
    assert report.ok and max(size for claim in report.checked for size in claim.inputs[0].shape) < 10


def test_inputs_of_high_rank_are_not_grown_past_the_limit():
    assert on_two(double, "...->...", (2,) * 11, find_missed=False).ok


def test_skipping_uneven_shards_keeps_them_from_the_rule():
    def even_only(x):
        assert x.is_even
        return x

    assert on_two(double, even_only, (4,), uneven="skip").ok
    assert "AssertionError" in on_two(double, even_only, (4,)).counterexample.cause


def test_a_default_mesh_with_too_many_layouts_is_named(monkeypatch):
    monkeypatch.setattr("shardsim.verify.rule_check.verify.MOST_LAYOUTS", 10)
    report = ss.verify_rule(double, "i->i", (4,))
    assert len(report.meshes) == 4 and "Not tried: mesh x=2,y=2,z=2 has 16 layouts" in repr(report)


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((double, "i->i"), {}, "Give the shape of each input"),
        ((double, (4,), (4,)), {}, "is not a rule"),
        ((3, "i->i", (4,)), {}, "is not a function"),
        ((double, "ij->ij", (4,)), {}, "do not fit rule 'ij->ij'"),
        ((jnp.matmul, "ik,kj->ij", (4, 3), (2, 2)), {}, r"cannot take inputs of shapes \[4, 3\], \[2, 2\]"),
        ((double, "i->i", (0,)), {}, "is empty"),
        ((lambda x: None, lambda x: x, (4,)), {}, "returns no elements"),
        ((double, lambda x: 7, (4,)), {}, "return a layout for each output"),
        ((double, lambda: None, (4,)), {}, "cannot be called"),
        ((double, "i->i", (4,)), {"uneven": "padd"}, "Did you mean 'pad'"),
        ((double, "i->i", (4,)), {"mesh": "2"}, r"takes meshes=\["),
        ((double, "i->i", (4,)), {"reverse": True}, "no direction"),
        ((double, "i->i", (4,)), {"meshes": ["2x2x2x2"]}, "one to three axes"),
        ((double, "i->i", (4,)), {"draw": lambda rng, shape: [1.0]}, "draw must return"),
        ((double, "i->i", (2**21,)), {"resize": False}, "the limit is 1,048,576"),
        ((jnp.add, lambda x, y: x, (2,) * 5, (2,) * 5), {"meshes": ["2x2x2"]}, "the limit is 50,000"),
        ((jax.nn.softmax, None, (4,)), {}, "one primitive"),
        (("matmull", None, (4,)), {}, "Did you mean 'matmul'"),
        (("relu", None, (4,)), {"uneven": "cut"}, "padded blocks"),
    ],
)
def test_bad_input(args, options, message):
    with pytest.raises(ss.ShardsimError, match=message):
        ss.verify_rule(*args, **options)


@pytest.mark.parametrize(("axes", "rank", "kinds"), [(1, 0, 1), (2, 2, 0), (3, 2, 0), (3, 3, 2)])
def test_every_layout_is_listed_once(axes, rank, kinds):
    mesh = ss.Mesh(dict.fromkeys("xyz"[:axes], 2))
    listed = list(layouts.every_tensor(Type((8,) * rank, np.dtype("f")), mesh, ["sum", "max"][:kinds]))
    assert len(set(listed)) == len(listed) == layouts.count_dealings(axes, rank, kinds)


def test_the_interpreter_agrees_with_xla():
    def everything(x, y):
        product = jnp.einsum("ibk,kjb->bij", x, y)
        spread = lax.broadcast_in_dim(product.max(0), (2, 3, 5), (1, 2))
        mixed = jnp.minimum(jnp.maximum(product - spread, -1.0) * product, 0.5) + 1
        return jnp.concatenate([mixed.min(1, keepdims=True).squeeze(1), mixed.sum(1)]).T.reshape(-1)

    arrays = [np.random.default_rng(0).random(shape, np.float32) for shape in [(3, 2, 4), (4, 5, 2)]]
    jaxpr = jax.make_jaxpr(everything)(*arrays)
    assert interpreter.can_interpret(jaxpr)
    np.testing.assert_allclose(*interpreter.interpret(jaxpr, arrays), jax.jit(everything)(*arrays), atol=1e-5)
    assert not interpreter.can_interpret(jax.make_jaxpr(jnp.tanh)(1.0))
    assert not interpreter.can_interpret(jax.make_jaxpr(double)(np.ones(2, jnp.bfloat16)))


# The given sizes are even on some axes and uneven on others. `python tests/rule_cases.py` tries far more.
QUICKLY = {"resize": False, "find_missed": False}


def splits_something(report):
    return any(layouts.axes_used((*claim.inputs, *claim.outputs)) for claim in report.checked)


@pytest.mark.parametrize(("op", "inputs", "attrs"), NAMED, ids=[f"{op} {x}" for op, x, _ in NAMED])
def test_named_ops_pass(op, inputs, attrs):
    forward = ss.verify_rule(op, None, *inputs.split(), meshes=["2x3"], **QUICKLY, **attrs)
    assert forward.ok and splits_something(forward), forward
    backward = on_two(op, None, *inputs.split(), reverse=True, **QUICKLY, **attrs)
    assert backward.ok, backward


def test_no_named_op_is_left_out():
    built_in = {name for name, op in NAMED_OPS.items() if op.function.__module__.startswith("shardsim.")}
    assert {op for op, _, _ in NAMED} == built_in


@pytest.mark.parametrize("name", PRIMITIVES)
def test_the_rules_of_primitives_pass(name):
    fn, inputs = PRIMITIVES[name]
    report = on_two(fn, None, *inputs.split(), **QUICKLY)
    assert report.ok and splits_something(report), report


def test_no_rule_of_a_primitive_is_left_out():
    """Many primitives share one rule, and one of them stands for it."""
    rules = {name: entry.make for name, entry in registry._BUILT_IN.items()}
    assert set(rules.values()) == {rules[name] for name in (*PRIMITIVES, *BEYOND_REACH)}


def test_a_named_op_with_a_wrong_kernel_fails(monkeypatch):
    monkeypatch.setattr(NAMED_OPS["mean"], "kernel", None)
    assert not on_two("mean", None, (4,), **QUICKLY).ok
