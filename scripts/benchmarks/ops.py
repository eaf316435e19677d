"""Single ops: `infer`, `run`, `check`, `check_all` and `verify_rule`."""

import importlib.util
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardsim as ss
from benchmarks.timing import Row, Rows, Work, contest, seconds, side_by_side
from shardsim.runtime.arrays import padded_shape

MESH = {"x": 2, "y": 3}


def infer(size: str) -> Rows:
    x, y = ss.Tensor((66, 32), [1, 0]), ss.Tensor((32, 48))
    if size == "small" and importlib.util.find_spec("paddle"):
        again = lambda: ss.infer("matmul", x, y, mesh=MESH)  # noqa: E731
        yield contest("`infer`, a repeated question", again, "Paddle's C++ rule", _paddle_rule(), 15, 2000)
    sizes, batch = (MESH, ()) if size == "small" else ({"x": 32, "y": 6, "a": 16, "b": 16}, (64, 64))
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Explicit,) * len(sizes))
    lead, shapes = list(sizes)[2:], [(*batch, rows, 32) for rows in range(6, 12000, 6)]

    def typed(shape: tuple[int, ...], *spec: str) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, "f4", sharding=NamedSharding(mesh, P(*spec)))

    ours = iter([ss.Tensor(shape, P(*lead, "y", "x")) for shape in shapes])
    theirs, right = iter([typed(shape, *lead, "y", "x") for shape in shapes]), typed((32, 48), "x")
    with jax.sharding.use_abstract_mesh(mesh):
        yield contest(
            f"`infer`, a new question on {mesh.size:,} devices",
            lambda: ss.infer("matmul", next(ours), y, mesh=sizes),
            "`jax.eval_shape` on Explicit axes",
            lambda: jax.eval_shape(
                lambda a, b: jnp.matmul(a, b, out_sharding=P(*lead, "y")), next(theirs), right
            ),
            15,
            100,
        )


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


def run(size: str) -> Rows:
    side = {"small": 128, "large": 2048}[size]
    step = ss.infer("matmul", f"{side}/y,{side}/x", f"{side}/x,{side}", mesh={"x": 2, "y": 2})
    mesh, specs = ss.devices_for(step.mesh).mesh, tuple(tensor.spec for tensor in step.given)
    arrays = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(ss.random_inputs(step), specs)]
    by_hand = jax.jit(
        jax.shard_map(lambda a, b: jax.lax.psum(a @ b, "x"), mesh=mesh, in_specs=specs, out_specs=P("y"))
    )
    yield contest(
        f"`run`, a {side}x{side} matmul",
        lambda: ss.run(step, *arrays),
        "`shard_map` by hand",
        lambda: by_hand(*arrays).block_until_ready(),
        21,
    )


def _matmuls() -> Iterator[ss.Step]:
    layouts = [
        "{}/x,{} {},{}/y",
        "{}/y,{}/x {},{}",
        "{},{} {}/y,{}/x",
        "{},{}/x {}/x,{}/y",
        "{}/x,{}/y {}/y,{}",
    ]
    for (m, k, n), layout in zip(itertools.product(range(6, 102, 6), repeat=3), itertools.cycle(layouts)):
        yield ss.infer("matmul", *layout.format(m, k, k, n).split(), mesh=MESH)


def check_all(size: str) -> Rows:
    steps, count = _matmuls(), {"small": 24, "large": 480}[size]
    packed, alone = side_by_side(
        lambda: ss.check_all(itertools.islice(steps, count)),
        lambda: [ss.check(next(steps)) for _ in range(12)],
        3,
    )
    yield Row(f"`check_all`, each of {count} cases", packed / count, "`check` in a loop", alone / 12)


def verify_rule(size: str) -> Rows:
    """The baseline compiles only the rule's distinct answers, and looks for no missed layouts."""
    rule, shapes = {
        "small": ("ik,kj->ij", [(64, 32), (32, 48)]),
        "large": ("bik,bkj->bij", [(12, 192, 96), (12, 96, 144)]),
    }[size]
    reports = []
    ours = seconds(lambda: reports.append(ss.verify_rule(jnp.matmul, rule, *shapes, meshes=["2x2", "2x3"])))
    (report,) = reports
    assert report.ok, report
    theirs = seconds(lambda: [_compile_and_compare(*claim) for claim in report.checked])
    yield Row(f"`verify_rule`, `{rule}`", ours, "A compile for each answer", theirs)


def _compile_and_compare(mesh: ss.Mesh, inputs: list[ss.Tensor], outputs: list[ss.Tensor]) -> None:
    function = jax.shard_map(
        lambda x, y: jax.lax.psum(x @ y, outputs[0].partial),
        mesh=ss.devices_for(mesh).mesh,
        in_specs=tuple(x.spec for x in inputs),
        out_specs=outputs[0].spec,
    )
    x, y = (np.random.default_rng(0).random(padded_shape(x), np.float32) for x in inputs)
    np.testing.assert_allclose(jax.jit(function)(x, y), x @ y, rtol=1e-4)


PARTS = infer, run, check_all, verify_rule
