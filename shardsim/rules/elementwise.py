"""Primitives that treat each element, or each matrix or key of a batch, on its own."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from shardsim.rules.op import Block, Family, Op
from shardsim.rules.registry import JAX_VERSION, kernel_for, rule_for
from shardsim.rules.rule import Rule, make_rule

ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp clz complex conj convert_element_type cos cosh cospi digamma div eq eq_to
    erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag
    integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul mulhi ne neg
    nextafter not one_minus_square or polygamma polynomial population_count pow random_fold_in
    random_gamma_grad random_seed real reduce_precision regularized_incomplete_beta rem round rsqrt
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square sub
    tan tanh tanpi threefry2x32 xor zeta
""".split()  # noqa: SIM905

# How many trailing dimensions of the first operand make one matrix or vector.
LINEAR_ALGEBRA = dict.fromkeys(
    """cholesky cholesky_update eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur
    svd symmetric_product triangular_solve tridiagonal""".split(),  # noqa: SIM905
    2,
) | {"lu_pivots_to_permutation": 1, "tridiagonal_solve": 1}


@rule_for(*ELEMENTWISE, family=Family.ELEMENTWISE)
def pointwise(op: Op) -> Rule:
    """Operands are scalars or have the result's shape; lowering has broadcast the others."""
    labels = [range(len(shape)) for shape in op.shapes]
    return make_rule(labels[: len(op.operands)], labels[len(op.operands) :], op.shapes)


def batched(op: Op, batch_rank: int, whole: bool = True) -> Rule:
    """The leading dimensions are shared, and each tensor's others are its own."""
    labels = [
        [d if d < batch_rank else (t, d) for d in range(len(shape))] for t, shape in enumerate(op.shapes)
    ]
    own = [label for dims in labels for label in dims[batch_rank:]] if whole else []
    return make_rule(labels[: len(op.operands)], labels[len(op.operands) :], op.shapes, whole=own)


@rule_for("bitcast_convert_type", "random_wrap", "random_unwrap", family=Family.ELEMENTWISE)
def reinterpret(op: Op) -> Rule:
    """One side may have a last dimension that spells out the other side's elements."""
    if len(op.shapes[0]) != len(op.shapes[1]):
        op.family = Family.BY_RULE
    return batched(op, min(map(len, op.shapes)))


@rule_for(*LINEAR_ALGEBRA, family=Family.BY_RULE)
def matrix_function(op: Op) -> Rule:
    return batched(op, len(op.shapes[0]) - LINEAR_ALGEBRA[op.name])


@kernel_for(*LINEAR_ALGEBRA)
def _matrix_block(block: Block, *operands: Any) -> Any:
    """On JAX 0.10's CPU, devices that each spread a batch over the threads can all wait for one another."""
    if JAX_VERSION >= (0, 11):
        return block.op.bind(*operands)

    def one_by_one(*operands: Any) -> Any:
        if operands[0].ndim == LINEAR_ALGEBRA[block.op.name]:
            return block.op.bind(*operands)
        return lax.map(lambda row: one_by_one(*row), operands)

    return lax.platform_dependent(*operands, cpu=one_by_one, default=block.op.bind)


@rule_for("fft", family=Family.FFT)
def fft(op: Op) -> Rule:
    operand, result = op.shapes
    dims = range(len(operand))
    resized = [dim for dim in dims if operand[dim] != result[dim]]
    return make_rule([dims], [dims], op.shapes, whole=dims[-len(op.params["fft_lengths"]) :], blocked=resized)


@kernel_for("fft")
def _fft_block(block: Block, operand: Any) -> Any:
    """JAX 0.10 may store an FFT's arrays in an order that the CPU then rejects. A flat array has only one."""

    def in_row_order(x: Any) -> Any:
        return lax.optimization_barrier(x.ravel()).reshape(x.shape)

    return in_row_order(block.op.bind(in_row_order(operand)))


@rule_for("random_bits", "random_split", family=Family.BROADCAST)
def random_draw(op: Op) -> Rule:
    """Each element depends on its key and its position alone, so any layout is free."""
    if "fry" not in str(op.operands[0].dtype):
        op.doubt = (
            f"only threefry keys are modelled; {op.operands[0].dtype} may be drawn whole on each device"
        )
    return batched(op, len(op.shapes[0]), whole=False)


@kernel_for("random_bits", "random_split")
def _draw_block(block: Block, key: Any) -> Any:
    def own_part(drawn: Any) -> Any:
        for dim in range(key.ndim, drawn.ndim):
            if block.is_split(-1, dim):
                positions = block.offset(-1, dim) + lax.iota(jnp.int32, block.shapes[0][dim])
                drawn = drawn[(slice(None),) * dim + (positions,)]
        return drawn

    return jax.tree.map(own_part, block.op.bind(key))


@rule_for(
    *("pure_callback", "io_callback", "debug_callback", "debug_print", "rng_bit_generator", "rng_uniform"),
    family=Family.REPLICATED,
)
def on_one_device(op: Op) -> None:
    if any(op.shapes):
        op.doubt = f"{op.name} needs whole arrays; the cost of bringing them to it is rough"
