"""A seeded generator of small programs, with random meshes and layouts."""

import math
import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

MESHES = [
    {"x": 2, "y": 4},
    {"x": 4, "y": 2},
    {"x": 2, "y": 3},
    {"x": 2, "y": 2, "z": 2},
    {"x": 8},
    {"x": 2, "y": 2},
]
SIZES = [4, 6, 8, 12, 16, 24]


class Case(NamedTuple):
    name: str
    fn: object
    args: tuple
    mesh: dict
    in_specs: object


def array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def random_spec(pick, shape, mesh, even=True):
    dims, left = [[] for _ in shape], list(shape)
    for name in pick.sample(list(mesh), len(mesh)):
        fitting = [dim for dim, size in enumerate(left) if size % mesh[name] == 0 or not even]
        if fitting and pick.random() < 0.7:
            dim = pick.choice(fitting)
            dims[dim].append(name)
            left[dim] //= mesh[name]
    return P(*(tuple(names) or None for names in dims))


class Draft:
    """Each op below takes this and its operand's shape, and returns a function of (x, *new arguments)."""

    def __init__(self, seed):
        self.pick = random.Random(seed)
        self.mesh = self.pick.choice(MESHES)
        self.args = []

    def size(self):
        return self.pick.choice(SIZES)

    def dim(self, shape):
        return self.pick.randrange(len(shape))

    def takes(self, *shape, dtype=jnp.float32):
        self.args.append(array(*shape, dtype=dtype))


def add(draft, shape):
    draft.takes(*shape)
    return lambda x, y: jnp.tanh(x) + y


def scale(draft, shape):
    draft.takes(*(size if draft.pick.random() < 0.5 else 1 for size in shape[draft.dim(shape) :]))
    return lambda x, y: x * y


def matmul(draft, shape):
    dim = draft.dim(shape)
    draft.takes(shape[dim], draft.size())
    return lambda x, w: jnp.tensordot(x, w, (dim, 0))


def batched_dot(draft, shape):
    dims = draft.pick.sample(range(len(shape)), len(shape))
    cut = draft.pick.randint(0, len(dims) - 1)
    batch, summed = dims[:cut][:2], dims[cut : cut + draft.pick.randint(1, 2)]
    draft.takes(*(shape[dim] for dim in batch + summed), draft.size())
    own = range(len(batch) + len(summed))
    return lambda x, y: lax.dot_general(x, y, ((summed, own[len(batch) :]), (batch, own[: len(batch)])))


def reduce(draft, shape):
    dims = draft.pick.sample(range(len(shape)), max(1, min(len(shape) - 1, draft.pick.randint(1, 2))))
    how, keep = draft.pick.choice([jnp.sum, jnp.max, jnp.mean]), len(shape) == 1 or draft.pick.random() < 0.3
    return lambda x: how(x, dims, keepdims=keep)


def softmax(draft, shape):
    dim = draft.dim(shape)
    return lambda x: jax.nn.softmax(x, dim)


def argmax(draft, shape):
    dim = draft.dim(shape)
    return lambda x: x + jnp.argmax(x, dim, keepdims=True)


def transpose(draft, shape):
    order = draft.pick.sample(range(len(shape)), len(shape))
    return lambda x: x.transpose(order)


def reshape(draft, shape):
    start = draft.dim(shape)
    stop = draft.pick.randint(start + 1, len(shape))
    total = math.prod(shape[start:stop])
    first = draft.pick.choice([size for size in range(1, total + 1) if total % size == 0])
    middle = (total,) if first == 1 or len(shape) - (stop - start) > 2 else (first, total // first)
    return lambda x: x.reshape(*shape[:start], *middle, *shape[stop:])


def constrain(draft, shape):
    spec = random_spec(draft.pick, shape, draft.mesh, even=draft.pick.random() < 0.7)
    return lambda x: lax.with_sharding_constraint(x, spec)


def cut(draft, shape):
    dim = draft.dim(shape)
    size = shape[dim]
    start, stop, step = draft.pick.choice(
        [
            (0, -(-size // 2), 1),
            (size // 2, size, 1),
            (min(1, size - 1), size, 1),
            (0, size, 2),
            (size - 1, size, 1),
        ]
    )
    return lambda x: lax.slice_in_dim(x, start, stop, step, dim)


def pad(draft, shape):
    dim, edges = (
        draft.dim(shape),
        (draft.pick.randint(0, 2), draft.pick.randint(0, 3), draft.pick.choice([0, 0, 1])),
    )
    return lambda x: lax.pad(x, 0.5, [edges if d == dim else (0, 0, 0) for d in range(len(shape))])


def roll(draft, shape):
    dim, shift = draft.dim(shape), draft.pick.choice([-1, 1, 2, 5])
    return lambda x: x - jnp.roll(x, shift, dim)


def flip(draft, shape):
    dim = draft.dim(shape)
    return lambda x: jnp.flip(x, dim)


def concatenate(draft, shape):
    dim = draft.dim(shape)
    draft.takes(*shape[:dim], draft.size(), *shape[dim + 1 :])
    return lambda x, y: jnp.concatenate([x, y], dim)


def cumsum(draft, shape):
    dim = draft.dim(shape)
    return lambda x: jnp.cumsum(x, dim)


def sort(draft, shape):
    dim = draft.dim(shape)
    return lambda x: jnp.sort(x, dim)


def top_k(draft, shape):
    return lambda x: lax.top_k(x, min(2, shape[-1]))[0]


def take(draft, shape):
    dim = draft.dim(shape)
    draft.takes(draft.size(), dtype=jnp.int32)
    return lambda x, ids: x[(slice(None),) * dim + (ids,)]


def take_along(draft, shape):
    dim = draft.dim(shape)
    draft.takes(*shape[:dim], draft.pick.choice([1, 4]), *shape[dim + 1 :], dtype=jnp.int32)
    return lambda x, ids: jnp.take_along_axis(x, ids, dim)


def scatter_add(draft, shape):
    rows = draft.size()
    draft.takes(rows, dtype=jnp.int32)
    draft.takes(rows, *shape[1:])
    return lambda x, ids, updates: x.at[ids].add(updates)


def dynamic_slice(draft, shape):
    dim = draft.dim(shape)
    draft.takes(dtype=jnp.int32)
    length = draft.pick.choice([1, -(-shape[dim] // 2)])
    return lambda x, start: lax.dynamic_slice_in_dim(x, start, length, dim)


def dynamic_update(draft, shape):
    dim = draft.dim(shape)
    length = draft.pick.choice([1, -(-shape[dim] // 2)])
    draft.takes(*shape[:dim], length, *shape[dim + 1 :])
    draft.takes(dtype=jnp.int32)
    return lambda x, new, start: lax.dynamic_update_slice_in_dim(
        x, new, start % (shape[dim] - length + 1), dim
    )


def pool(draft, shape):
    dim, (size, stride) = draft.dim(shape), draft.pick.choice([(2, 2), (3, 1), (3, 2)])
    sizes, strides = ([value if d == dim else 1 for d in range(len(shape))] for value in (size, stride))
    initial, how = draft.pick.choice([(-jnp.inf, lax.max), (0.0, lax.add)])
    return lambda x: lax.reduce_window(x, initial, how, sizes, strides, "SAME")


def convolve(draft, shape):
    if len(shape) < 3:
        return matmul(draft, shape)
    spatial, groups = len(shape) - 2, draft.pick.choice([1, 1, 1, shape[1]])
    draft.takes(
        shape[1] if groups > 1 else draft.size(),
        shape[1] // groups,
        *[draft.pick.choice([1, 3, 3])] * spatial,
    )
    strides = [draft.pick.choice([1, 1, 2])] * spatial
    return lambda x, kernel: lax.conv_general_dilated(x, kernel, strides, "SAME", feature_group_count=groups)


def scan(draft, shape):
    draft.takes(draft.pick.choice([3, 4]), shape[-1], shape[-1])
    return lambda x, stack: lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, stack)[0]


def branch(draft, shape):
    draft.takes(shape[-1], shape[-1])
    return lambda x, w: lax.cond(w.sum() > 0, lambda: x @ w, lambda: -x)


def iterate(draft, shape):
    dim = draft.dim(shape)

    def relax(x):
        def sweep(_, u):
            residual = x - 3 * u + jnp.roll(u, 1, dim)
            return u + residual / (4 + jnp.mean(residual**2))

        return lax.fori_loop(0, 3, sweep, jnp.zeros_like(x))

    return relax


def spectral(draft, shape):
    dim = draft.dim(shape)
    return lambda x: jnp.fft.irfft(jnp.fft.rfft(x, axis=dim) * 0.5, shape[dim], dim)


def border(draft, shape):
    dim, width, mode = (
        draft.dim(shape),
        draft.pick.randint(1, 2),
        draft.pick.choice(["wrap", "edge", "reflect"]),
    )
    return lambda x: jnp.pad(x, [(width * (d == dim),) * 2 for d in range(len(shape))], mode)


def stencil(draft, shape):
    before = (slice(None),) * draft.dim(shape)
    left, inner, right = ((*before, slice(*ends)) for ends in [(0, -2), (1, -1), (2, None)])
    how = draft.pick.choice(["set", "add"])
    return lambda x: getattr(x.at[inner], how)(x[left] - x[right])


def repeat(draft, shape):
    dim = draft.dim(shape)
    return lambda x: jnp.repeat(x, 2, dim)


def deposit(draft, shape):
    """Particles read a grid and write to it."""
    cells = min(2, len(shape))
    draft.takes(draft.size(), cells, dtype=jnp.int32)
    how = draft.pick.choice(["add", "max"])
    return lambda x, ids: getattr(x.at[tuple(ids.T)], how)(2 * x[tuple(ids.T)])


def solve(draft, shape):
    size = shape[-1]
    draft.takes(*shape[:-2], size, size)
    return lambda x, a: jnp.linalg.solve(a + 4 * size * jnp.eye(size), jnp.atleast_2d(x).mT).mT


# fmt: off
OPS = [
    add, scale, matmul, matmul, batched_dot, batched_dot, reduce, softmax, argmax, transpose, reshape,
    reshape, constrain, constrain, cut, pad, roll, flip, concatenate, cumsum, sort, top_k, take, take_along,
    scatter_add, dynamic_slice, dynamic_update, pool, convolve, scan, branch,
    iterate, spectral, border, stencil, repeat, deposit, solve,
]
# fmt: on


def generate(seed, length=4):
    draft = Draft(seed)
    draft.takes(*(draft.size() for _ in range(draft.pick.randint(2, 3))))
    current, stages, names = draft.args[0], [], []
    for _ in range(draft.pick.randint(1, length)):
        op, first = draft.pick.choice(OPS), len(draft.args)
        stages.append((op(draft, current.shape), slice(first, len(draft.args))))
        current = jax.eval_shape(_without_constraint(op, stages[-1][0]), current, *draft.args[first:])
        names.append(op.__name__)
        if len(current.shape) > 3:
            break

    def forward(*args):
        x = args[0]
        for stage, own in stages:
            x = stage(x, *args[own])
        return x

    fn = forward
    if length > 1 and draft.pick.random() < 0.3:
        floats = [index for index, arg in enumerate(draft.args) if arg.dtype == jnp.float32]
        fn = jax.grad(lambda *args: jnp.sum(forward(*args) ** 2), floats)
        names.append("grad")
    specs = tuple(random_spec(draft.pick, arg.shape, draft.mesh) for arg in draft.args)
    return Case("+".join(names), fn, tuple(draft.args), draft.mesh, specs)


def _without_constraint(op, stage):
    """Shapes are worked out under no mesh."""
    return (lambda x: x) if op is constrain else stage
