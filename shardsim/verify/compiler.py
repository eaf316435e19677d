"""Compiles with XLA, telling it the given layouts and nothing else."""

import contextlib
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from shardsim.errors import CompileError
from shardsim.layout.axes import Layout, effective, replicated
from shardsim.layout.dtypes import DType
from shardsim.layout.mesh import Mesh
from shardsim.layout.tensor import Tensor
from shardsim.private import IndivisibleError, nothing_cached
from shardsim.runtime.arrays import put
from shardsim.runtime.devices import on_mesh
from shardsim.runtime.hosts import on_host
from shardsim.verify.hlo import HloError, Module, parse_module
from shardsim.verify.hlo_devices import read_sharding

Specs = Sequence[PartitionSpec | None]
"""None leaves the choice to XLA."""

# For the CPU. Machine code is run once at most, so it need not be fast. Uncombined sums keep their lines.
_QUICKLY: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_disable_hlo_passes": "cpu-all-reduce-combiner",
}
_UNFUSED = _QUICKLY | {"xla_disable_hlo_passes": "fusion"}


class Compiled(NamedTuple):
    executable: Any
    propagated: Module | None = None
    """Just before partitioning, when every value has its layout."""

    def module(self) -> Module:
        return parse_module(self.executable.as_text())

    def run(self, inputs: Sequence[Any]) -> list[jax.Array]:
        # JAX 0.10 refuses its own arrays of 4-bit types here, for how it thinks they are packed.
        placed = [
            on_host(x) if _is_packed(x.dtype) else put(x, sharding)
            for x, sharding in zip(inputs, self.executable.input_shardings[0])
        ]
        return jax.block_until_ready(self.executable(*placed))


def _is_packed(dtype: DType) -> bool:
    return jnp.issubdtype(dtype, jnp.number) and jax.dtypes.itemsize_bits(dtype) < 8


def compile_on(
    mesh: jax.sharding.Mesh,
    function: Callable[..., Any],
    types: Sequence[Any],
    in_specs: Specs,
    out_specs: Specs | None = None,
    keep_layouts: bool = False,
    is_fused: bool = True,
) -> Compiled:
    """`function` takes arrays and returns a list of them."""

    def shardings(specs: Specs) -> list[NamedSharding | None]:
        return [None if spec is None else NamedSharding(mesh, spec) for spec in specs]

    def checked(*arrays: Any) -> list[Any]:
        return list(function(*arrays))

    if keep_layouts:  # a hit in the persistent cache would write no dump
        checked.__name__ = f"checked_{uuid.uuid4().hex}"
    abstract = [
        jax.ShapeDtypeStruct(
            kind.shape, kind.dtype, sharding=sharding, weak_type=getattr(kind, "weak_type", False)
        )
        for kind, sharding in zip(types, shardings(in_specs))
    ]
    on_cpu = _QUICKLY if is_fused else _UNFUSED
    options = on_cpu if mesh.devices.flat[0].platform == "cpu" else {}
    with on_mesh(mesh), nothing_cached(), _blaming_xla():
        jitted = jax.jit(checked, out_shardings=out_specs and shardings(out_specs), keep_unused=True)
        lowered = jitted.lower(*abstract)
        if not keep_layouts or mesh.size == 1:
            return Compiled(lowered.compile(options))
        with tempfile.TemporaryDirectory() as folder:
            executable = lowered.compile(
                options | {"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning"}
            )
            dumps = list(Path(folder).glob("*before_spmd-partitioning*"))
            return Compiled(executable, parse_module(dumps[0].read_text()) if dumps else None)


@contextlib.contextmanager
def _blaming_xla() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, IndivisibleError, NotImplementedError) as error:
        raise CompileError(f"jit itself fails on this program with these layouts: {error}") from error


def tensor_like(tensor: Tensor, sharding: Any, mesh: Mesh) -> Tensor:
    """`tensor`, in the layout that XLA chose for it."""
    layout: Layout | None = replicated(len(tensor.shape))
    if isinstance(sharding, NamedSharding):
        layout = effective(Tensor(tensor.shape, sharding.spec, mesh=mesh).layout)
    elif not sharding.is_fully_replicated:  # it prints as HLO does
        layout = read_sharding(str(sharding).partition("{")[2], len(tensor.shape), mesh)
    if layout is None:
        raise HloError("an order of devices", str(sharding))
    return Tensor.bound(mesh, tensor.shape, layout, tensor.dtype)
