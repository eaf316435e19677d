"""Compiles with XLA, telling it the given layouts and nothing else."""

import tempfile
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec

from shardsim.layout.axes import Layout, effective, replicated
from shardsim.layout.mesh import Mesh
from shardsim.layout.tensor import Tensor
from shardsim.runtime.devices import on_mesh
from shardsim.runtime.private import nothing_cached
from shardsim.verify.hlo import Module, parse_module

Specs = Sequence[PartitionSpec | None]
"""None leaves the choice to XLA."""

# Machine code is run once at most, so it need not be fast. Uncombined all-reduces keep their sources.
_QUICKLY_ON_CPU = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_disable_hlo_passes": "cpu-all-reduce-combiner",
}


class Compiled(NamedTuple):
    executable: Any
    propagated: Module | None = None
    """Just before partitioning, when every value has its layout."""

    def module(self) -> Module:
        return parse_module(self.executable.as_text())


def compile_on(
    mesh: jax.sharding.Mesh,
    function: Callable[..., Any],
    types: Sequence[Any],
    in_specs: Specs,
    out_specs: Specs | None = None,
    keep_layouts: bool = False,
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
    options = _QUICKLY_ON_CPU if mesh.devices.flat[0].platform == "cpu" else {}
    with on_mesh(mesh), nothing_cached():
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


def tensor_like(tensor: Tensor, sharding: Any, mesh: Mesh) -> Tensor:
    """`tensor`, in the layout that XLA chose for it."""
    layout: Layout = replicated(len(tensor.shape))
    if isinstance(sharding, NamedSharding):
        layout = effective(Tensor(tensor.shape, sharding.spec, mesh=mesh).layout)
    return Tensor.bound(mesh, tensor.shape, layout, tensor.dtype)
