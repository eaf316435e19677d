"""Scientific codes: stencils, spectral methods, solvers and statistics."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
from random_programs import array

from corpus.registry import case

TILED, ROWS = P("data", "model"), P(("data", "model"))


def laplacian(u):
    return sum(jnp.roll(u, shift, dim) for dim in range(u.ndim) for shift in (-1, 1)) - 2 * u.ndim * u


@case
def periodic_heat():
    return lambda u: lax.fori_loop(0, 5, lambda _, u: u + 0.1 * laplacian(u), u), (array(32, 64),), (TILED,)


@case
def jacobi_with_borders():
    def sweep(u):
        return u.at[1:-1, 1:-1].set((u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4)

    return sweep, (array(32, 64),), (TILED,)


@case
def padded_wave():
    def step(u, previous):
        p = jnp.pad(u, 1)
        return 2 * u - previous + 0.1 * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u)

    return step, (array(32, 64),) * 2, (TILED, TILED)


@case
def finite_volumes():
    def step(u):
        flux = jnp.diff(jnp.pad(u, [(1, 1), (0, 0)], mode="edge"), axis=0)
        return u + 0.1 * jnp.diff(flux, axis=0) + jnp.gradient(u, axis=1)

    return step, (array(64, 32),), (TILED,)


@case
def multigrid():
    def cycle(u):
        coarse = laplacian(u)[::2, ::2]
        return u + jnp.repeat(jnp.repeat(coarse, 2, 0), 2, 1)

    return cycle, (array(32, 64),), (TILED,)


@case
def spectral_poisson():
    def solve(f):
        k = jnp.fft.fftfreq(16)[:, None] ** 2 + jnp.fft.rfftfreq(32) ** 2 + 1
        return jnp.fft.irfft2(jnp.fft.rfft2(f) / k)

    return solve, (array(4, 16, 32),), (TILED,)


@case
def conjugate_gradients():
    def solve(a, b):
        def step(state):
            i, x, r, p = state
            image = a.T @ (a @ p) + p
            alpha = r @ r / (p @ image)
            left = r - alpha * image
            return i + 1, x + alpha * p, left, left + left @ left / (r @ r) * p

        return lax.while_loop(lambda state: state[0] < 4, step, (0, jnp.zeros_like(b), b, b))[1]

    return solve, (array(128, 64), array(64)), (TILED, P("model"))


@case
def n_body():
    def forces(x, mass):
        apart = x[:, None] - x[None]
        return jnp.sum(apart * mass[None, :, None] * (jnp.sum(apart**2, -1, keepdims=True) + 0.1) ** -1.5, 1)

    return forces, (array(64, 3), array(64)), (ROWS, ROWS)


@case
def k_means():
    def step(points, centres):
        nearest = jnp.argmin(jnp.sum((points[:, None] - centres) ** 2, -1), 1)
        return jax.ops.segment_sum(points, nearest, 8) / (jnp.bincount(nearest, length=8)[:, None] + 1)

    return step, (array(128, 16), array(8, 16)), (P("data"), P("model"))


@case
def gaussian_processes():
    def likelihood(x, y):
        covariance = jnp.exp(-jnp.sum((x[:, None] - x) ** 2, -1)) + jnp.eye(16)
        factor = jnp.linalg.cholesky(covariance)
        return y @ jax.scipy.linalg.cho_solve((factor, True), y) + jnp.log(jnp.diag(factor)).sum()

    return jax.vmap(likelihood), (array(8, 16, 4), array(8, 16)), (ROWS, ROWS)


@case
def least_squares():
    def fit(a, b):
        gram = a.T @ a + jnp.eye(16)
        return jnp.linalg.solve(gram, a.T @ b), jnp.linalg.eigvalsh(gram), jnp.abs(jnp.linalg.qr(a, "r"))

    return fit, (array(64, 16), array(64)), (TILED, P("data"))


@case
def batched_decompositions():
    def spectra(x):
        return (
            jnp.linalg.svd(x, compute_uv=False),
            jnp.linalg.slogdet(x + 2 * jnp.eye(8))[1],
            jnp.linalg.inv(x + 2 * jnp.eye(8)),
        )

    return spectra, (array(16, 8, 8),), (ROWS,)


@case
def monte_carlo():
    def price(key, strikes):
        paths = jnp.exp(
            jnp.cumsum(0.1 * lax.with_sharding_constraint(jax.random.normal(key, (256, 16)), P("data")), 1)
        )
        return jnp.maximum(paths[:, -1, None] - strikes, 0).mean(0), jnp.quantile(paths[:, -1], 0.9)

    return price, (jax.eval_shape(jax.random.key, 0), array(32)), (P(), P("model"))


@case
def particle_in_cell():
    def deposit(cells, charge, field):
        density = jnp.zeros(64).at[cells].add(charge)
        return density, charge * jnp.cumsum(field)[cells]

    return deposit, (array(512, dtype=jnp.int32), array(512), array(64)), (ROWS, ROWS, P("model"))


@case
def quantum_circuit():
    def apply(state, gate):
        for qubit in range(4):
            state = jnp.moveaxis(jnp.tensordot(gate, state, (1, qubit)), 0, qubit)
        return jnp.abs(state) ** 2

    return apply, (array(4, 4, 4, 4, dtype=jnp.complex64), array(4, 4, dtype=jnp.complex64)), (TILED, P())


@case
def image_filters():
    def smooth(images):
        blurred = jax.vmap(lambda x: jax.scipy.signal.convolve2d(x, jnp.ones((5, 5)) / 25, "same"))(images)
        return jax.image.resize(blurred, (4, 16, 16), "bilinear")

    return smooth, (array(4, 32, 32),), (TILED,)
