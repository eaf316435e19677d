"""Times shardsim beside its baselines, in one run, and prints the ratios.

python scripts/benchmark.py                  # everything
python scripts/benchmark.py infer run        # some parts
python scripts/benchmark.py predict --layers=8

`infer` is also timed against Paddle's C++ rule if `paddlepaddle` is installed.
"""

import importlib.util
import itertools
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardsim as ss

LAYERS = flags.DEFINE_integer("layers", 32, "Unrolled layers of the large decoder.", lower_bound=1)
MESH = {"x": 2, "y": 3}
Work = Callable[[], object]


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def side_by_side(works: list[Work], repeats: int, calls: int = 1) -> list[float]:
    """Each one's median time per call. They take turns, so that they share the machine's moods."""
    rounds = [
        [seconds(lambda w=work: [w() for _ in range(calls)]) / calls for work in works]
        for _ in range(repeats + 1)
    ]
    return [statistics.median(times) for times in zip(*rounds[1:])]


def say(what: str, ours: float, baseline: str, theirs: float) -> None:
    scale, unit = (1e6, "us") if min(ours, theirs) < 1e-3 else (1e3, "ms")
    times = f"{what}: {ours * scale:,.1f} {unit}; {baseline}: {theirs * scale:,.1f} {unit}"
    print(f"{times}; {theirs / ours:.2f}x faster", flush=True)


def infer() -> None:
    x, y = ss.Tensor((66, 32), [1, 0]), ss.Tensor((32, 48))
    if importlib.util.find_spec("paddle"):
        times = side_by_side([lambda: ss.infer("matmul", x, y, mesh=MESH), _paddle_rule()], 15, 2000)
        say("infer, a repeated question", times[0], "Paddle's rule", times[1])
    mesh = AbstractMesh((2, 3), ("x", "y"), (AxisType.Explicit,) * 2)
    fresh = range(6, 60000, 6)

    def typed(shape: tuple[int, int], spec: P) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, "f4", sharding=NamedSharding(mesh, spec))

    ours = iter([ss.Tensor((rows, 32), [1, 0]) for rows in fresh])
    theirs, right = iter([typed((rows, 32), P("y", "x")) for rows in fresh]), typed((32, 48), P("x"))
    with jax.sharding.use_abstract_mesh(mesh):
        works: list[Work] = [
            lambda: ss.infer("matmul", next(ours), y, mesh=MESH),
            lambda: jax.eval_shape(lambda a, b: jnp.matmul(a, b, out_sharding=P("y")), next(theirs), right),
        ]
        times = side_by_side(works, 15, 100)
    say("infer, a new question", times[0], "jax.eval_shape", times[1])


def _paddle_rule() -> Work:
    from paddle.distributed import ProcessMesh
    from paddle.distributed.auto_parallel.static.dist_attribute import DistTensorSpec, TensorDistAttr
    from paddle.framework import core

    def spec(shape: list[int], mapping: list[int]) -> Any:
        attr = TensorDistAttr()
        attr.process_mesh, attr.dims_mapping = ProcessMesh([[0, 1, 2], [3, 4, 5]]), mapping
        return DistTensorSpec(shape, attr)

    rule, x, y = core.get_phi_spmd_rule("matmul"), spec([66, 32], [1, 0]), spec([32, 48], [-1, -1])
    return lambda: rule.infer_forward(x, y, False, False)


def run() -> None:
    step = ss.infer("matmul", "2048/y,2048/x", "2048/x,2048", mesh={"x": 2, "y": 2})
    mesh, specs = ss.devices_for(step.mesh).mesh, tuple(tensor.spec for tensor in step.given)
    arrays = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(ss.random_inputs(step), specs)]
    by_hand = jax.jit(
        jax.shard_map(lambda a, b: jax.lax.psum(a @ b, "x"), mesh=mesh, in_specs=specs, out_specs=P("y"))
    )
    times = side_by_side([lambda: ss.run(step, *arrays), lambda: by_hand(*arrays).block_until_ready()], 21)
    say("run, a 2048x2048 matmul", times[0], "shard_map by hand", times[1])


def check_all() -> None:
    layouts = [
        ("/x", "", "", "/y"),
        ("/y", "/x", "", ""),
        ("", "", "/y", "/x"),
        ("", "/x", "/x", "/y"),
        ("/x", "/y", "/y", ""),
    ]
    sizes = itertools.product(range(6, 102, 6), repeat=3)
    steps = (
        ss.infer("matmul", f"{m}{a},{k}{b}", f"{k}{c},{n}{d}", mesh=MESH)
        for (m, k, n), (a, b, c, d) in zip(sizes, itertools.cycle(layouts))
    )
    packed, alone = side_by_side(
        [
            lambda: ss.check_all(itertools.islice(steps, 96)),
            lambda: [ss.check(next(steps)) for _ in range(12)],
        ],
        3,
    )
    say("check_all, per case", packed / 96, "check in a loop", alone / 12)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    reports = ss.check_all(itertools.islice(steps, 2000))
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000
    print(f"check_all, {len(reports):,} cases: peak memory {before / 1000:.0f} MB, plus {grown:.0f} MB")


def decoder(layers: int, width: int, batch: int, length: int) -> tuple[Any, tuple[Any, ...], Any]:
    """An AdamW step of an unrolled decoder, with FSDP over `data` and tensor parallelism over `model`."""

    def normalised(x: jax.Array, gain: jax.Array) -> jax.Array:
        return gain * x / jnp.sqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        x = params["table"][tokens]
        for w in params["layers"]:
            x = jax.lax.with_sharding_constraint(x, P("data"))
            heads = [
                (normalised(x, w["gain1"]) @ w[f"{name}_in"]).reshape(batch, length, width // 32, 32)
                for name in "qkv"
            ]
            x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape) @ w["attention_out"]
            h = normalised(x, w["gain2"])
            x += (jax.nn.silu(h @ w["gate_in"]) * (h @ w["wide_in"])) @ w["wide_out"]
        return optax.softmax_cross_entropy_with_integer_labels(
            x[:, :-1] @ params["table"].T, tokens[:, 1:]
        ).mean()

    def step(params: Any, state: Any, tokens: jax.Array) -> Any:
        updates, state = optax.adamw(1e-3).update(jax.grad(loss)(params, tokens), state, params)
        return optax.apply_updates(params, updates), state

    shapes = dict.fromkeys(["q_in", "k_in", "v_in", "attention_out"], (width, width)) | dict.fromkeys(
        ["gain1", "gain2"], (width,)
    )
    shapes |= {"gate_in": (width, 3 * width), "wide_in": (width, 3 * width), "wide_out": (3 * width, width)}
    layer = {name: jax.ShapeDtypeStruct(shape, "f4") for name, shape in shapes.items()}
    params = {"table": jax.ShapeDtypeStruct((8 * width, width), "f4"), "layers": [layer] * layers}
    args = params, jax.eval_shape(optax.adamw(1e-3).init, params), jax.ShapeDtypeStruct((batch, length), "i4")
    specs = [
        ("_in$", P("data", "model")),
        ("_out$|table$", P("model", "data")),
        ("gain", P()),
        ("tokens", P("data")),
    ]
    return step, args, specs


def _jitted(plan: ss.Plan, fn: Any, args: tuple[Any, ...]) -> tuple[Any, Any]:
    """The user's own way: `jit` with the arguments' shardings."""
    mesh = ss.devices_for(plan.mesh).mesh
    shardings = jax.tree.structure(args).unflatten(
        tensor.sharding(mesh) for tensor in plan.arguments.values()
    )
    return jax.jit(fn, in_shardings=shardings), mesh


def predict() -> None:
    def answer(program: ss.Program, data: int, model: int) -> ss.Plan:
        plan = ss.predict(program, mesh={"data": data, "model": model}, in_specs=specs)
        assert plan.bytes_sent and plan.out_specs
        return plan

    def further(program: ss.Program) -> float:
        meshes = [(4, 8), (16, 2), (32, 16), (8, 4), (128, 8)]
        return statistics.median(seconds(lambda sizes=sizes: answer(program, *sizes)) for sizes in meshes)

    fn, args, specs = decoder(LAYERS.value, 4096, 4096, 2048)
    start = time.perf_counter()
    plan = answer(program := ss.trace(fn, *args, mesh={"data": 2, "model": 4}), 2, 4)
    first, each = time.perf_counter() - start, further(program)
    say("predict, on 65,536 devices", seconds(lambda: answer(program, 4096, 16)), "on 32 to 1,024", each)
    jax.clear_caches()
    jitted, mesh = _jitted(plan, fn, args)
    with jax.set_mesh(mesh):
        start = time.perf_counter()
        compiling = seconds(jitted.lower(*args).compile)
        say(
            f"predict, first answer for {len(plan.steps):,} ops",
            first,
            "jit's trace and compile",
            time.perf_counter() - start,
        )
    say("predict, each further mesh", each, "XLA's compile", compiling)
    fn, args, specs = decoder(10 * LAYERS.value, 4096, 4096, 2048)
    say(
        "predict, a tenth of ten times the layers",
        further(ss.trace(fn, *args, mesh=plan.mesh)) / 10,
        "the usual size",
        each,
    )


def replay() -> None:
    fn, args, specs = decoder(2, 256, 16, 64)
    plan = ss.predict(fn, *args, mesh={"data": 2, "model": 4}, in_specs=specs)
    jitted, mesh = _jitted(plan, fn, args)
    arrays = [
        jax.device_put(np.abs(x), t.sharding(mesh))
        for x, t in zip(ss.random_inputs(plan), plan.arguments.values())
    ]
    values = jax.tree.structure(args).unflatten(arrays)

    def by_xla() -> object:
        with jax.set_mesh(mesh):
            return jax.block_until_ready(jitted(*values))

    times = side_by_side([lambda: ss.run(plan, *values), by_xla], 15)
    say("run, a decoder's train step", times[0], "XLA's own sharded program", times[1])


def command_line() -> None:
    def python(*words: str) -> Work:
        return lambda: subprocess.run([sys.executable, *words], check=True, capture_output=True)

    example = os.path.join(os.path.dirname(__file__), "../examples/mlp.py:train")
    commands = {"--help": [], "explain": [example, "--mesh=data=64,model=4"], "check": []}
    works = [python("-m", "shardsim", name, *rest) for name, rest in commands.items()]
    *times, importing = side_by_side([*works, python("-c", "import jax")], 3)
    for name, taken in zip(commands, times):
        say(f"shardsim {name}", taken, "import jax", importing)


PARTS = {part.__name__: part for part in (check_all, infer, run, replay, predict, command_line)}


def main(argv: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    if not PARTS.keys() >= set(argv[1:]):
        raise app.UsageError(f"The parts are: {', '.join(PARTS)}.")
    print(f"JAX {jax.__version__}, {os.cpu_count()} cores")
    for name in argv[1:] or PARTS:
        PARTS[name]()


if __name__ == "__main__":
    app.run(main)
