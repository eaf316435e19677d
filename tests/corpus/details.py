"""Small programs, each of which needs one particular habit of XLA's to be predicted."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import sparse
from jax.sharding import PartitionSpec as P
from random_programs import array

from corpus.registry import case

TILED = P("data", "model")


@case
def reflected_borders():
    """Slices of concatenations fold away, and the narrow border becomes two uneven rolls."""
    return lambda u: jnp.pad(u, ((2, 2), (1, 1)), "reflect")[1:, 2:], (array(32, 64),), (TILED,)


@case
def flips_of_uneven_blocks():
    return lambda u: (u[::-1, ::-1], u[2:, 4:][::-1, ::-1]), (array(32, 64),), (TILED,)


@case
def gradient_of_an_interior_update():
    """Its gather at a constant place is a slice."""
    return jax.grad(lambda u, v: (u.at[1:-1].add(v[2:]) ** 2).sum(), 1), (array(32, 64),) * 2, (TILED, TILED)


@case
def inner_product_with_a_history():
    """The history learns its layout from the other operand of a product that gives a scalar."""
    return (
        lambda v, i: jnp.ones((4, 256)).at[i].multiply(2)[i] @ v,
        (array(256), array(dtype="i4")),
        (P("model"), P()),
    )


@case
def solve_in_the_operands_batch_layout():
    def invert(a):
        factors = lax.linalg.lu(a + 40 * jnp.eye(8))[0]
        return lax.with_sharding_constraint(factors, P(("data", "model")))

    return invert, (array(16, 8, 8),), (TILED,)


@case
def square_gradient_of_a_branch():
    """Both free dimensions want one axis, and the order of Shardy's visits decides."""

    def loss(x, w):
        return (jnp.cumsum(lax.cond(w.sum() > 0, lambda: x @ w, lambda: -x), 1) ** 2).sum()

    return jax.grad(loss, (0, 1)), (array(16, 24), array(24, 24)), (P(None, "model"), P("model"))


@case
def lookup_on_an_axis_of_three():
    """XLA will not borrow a factor of 3 from the indices, and replicates them."""
    args = array(24, 24), array(6, dtype="i4"), array(6, 24)
    specs = P(None, "y"), P(("y", "x")), P(None, "y")
    return lambda x, ids, rows: x.at[ids].add(rows), args, specs, {"x": 2, "y": 3}


@case
def overlapping_max_pool_gradient():
    def loss(u):
        return (lax.reduce_window(u, -jnp.inf, lax.max, (3, 3), (2, 2), "SAME") ** 2).sum()

    return jax.grad(loss), (array(32, 64),), (TILED,)


@case
def depthwise_convolution_with_a_split_kernel():
    """XLA moves the image to the kernel's layout, however much larger it is."""

    def convolve(x, w):
        return lax.conv_general_dilated(x, w, (1,), "SAME", feature_group_count=8)

    return convolve, (array(16, 8, 32), array(8, 1, 3)), (P("model"), P("model"))


@case
def spectrum_of_one_field():
    """Left to itself, JAX 0.10 stores this in an order that its FFT rejects."""
    return lambda u: jnp.fft.rfft2(u), (array(1, 32, 32),), (P(None, "data", "model"),)


@case
def ragged_and_sparse_products():
    def products(x, w, values, places):
        return lax.ragged_dot(x, w, jnp.array([24, 8])), sparse.BCOO((values, places), shape=(32, 32)) @ x

    args = array(32, 16), array(2, 16, 8), array(64), array(64, 2, dtype="i4")
    return products, args, (P(None, "model"), P(None, "model"), P("data"), P("data"))


@case
def scan_over_a_stack_split_by_layer():
    """The loop's own copy of the stack takes the axis that its rows need, before it is gathered."""

    def layers(x, stack):
        return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, stack)[0]

    return layers, (array(12, 24), array(4, 24, 24)), (P(None, "y"), P("x")), {"x": 2, "y": 2}


@case
def product_added_to_an_array_split_the_other_way():
    """After JAX 0.10 the product is gathered whole for the sum, instead of by all-to-all."""

    def both_ways(x, w, rows, columns):
        product = x @ w
        return columns * product, rows + product

    args = array(32, 16), array(16, 64), array(32, 64), array(32, 64)
    return both_ways, args, (P(), P(None, "model"), P("model"), P(None, "model"))
