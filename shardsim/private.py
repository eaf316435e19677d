"""Every use of a JAX name that is not public. Each has a test that fails if JAX changes it."""

import gc
import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax._src import config
from jax._src.core import Literal, jaxprs_in_params  # also in jax.extend, which takes 0.1 s to load Pallas
from jax._src.interpreters import mlir
from jax._src.lax import lax
from jax._src.sharding import IndivisibleError
from jaxlib import xla_client

__all__ = [
    "IndivisibleError",
    "Literal",
    "definition_on_cpu",
    "jaxprs_in_params",
    "make_shard_maps_forget",
    "new_cpu_devices",
    "nothing_cached",
    "static_argnums_of",
]


def new_cpu_devices(count: int) -> Sequence[Any]:
    """A second CPU client: unlike JAX's own setting, it can be made after JAX has started."""
    return xla_client.make_cpu_client(num_devices=count).devices()


def nothing_cached() -> AbstractContextManager[Any]:
    """Keeps this thread's compiles out of the user's persistent cache."""
    return config.persistent_cache_min_compile_time_secs(math.inf)


def make_shard_maps_forget(mesh: jax.sharding.AbstractMesh) -> None:
    """A `shard_map` that names no mesh keeps the first that it is called under, and then refuses others.

    A prediction's mesh is imaginary, so it must not stay in the user's functions.
    """
    wrapper = jax.shard_map(lambda: (), in_specs=(), out_specs=())  # it hides the function that we want
    (code,) = (
        x.__code__ for x in inspect.getclosurevars(wrapper).nonlocals.values() if inspect.isfunction(x)
    )
    for function in filter(inspect.isfunction, gc.get_referrers(code)):
        cell = dict(zip(code.co_freevars, function.__closure__ or ())).get("mesh")  # gone in JAX 0.12
        if cell and isinstance(cell.cell_contents, jax.sharding.AbstractMesh) and cell.cell_contents == mesh:
            cell.cell_contents = None


def static_argnums_of(jitted: Any) -> Sequence[int]:
    """Those of a `jax.jit`, which has worked them out if it was given names. Other functions have none."""
    return jitted._jit_info.static_argnums if hasattr(jitted, "_jit_info") else ()


def definition_on_cpu(primitive: Any) -> tuple[Callable[..., Any], bool] | None:
    """The JAX function that the CPU runs for a primitive, and whether an accelerator has another way."""
    if primitive.name == "ragged_dot_general":  # newer JAX picks this definition inside its lowering
        return lax._ragged_dot_general_impl, True
    special = {
        name: rules[primitive]
        for name, rules in mlir._platform_specific_lowerings.items()
        if primitive in rules
    }
    rule = getattr(special.pop("cpu", None) or mlir._lowerings.get(primitive), "rule", None)
    if getattr(rule, "__code__", None) is not mlir.lower_fun(abs).__code__:
        return None
    return inspect.getclosurevars(rule).nonlocals["fun"], bool(special)  # type: ignore[arg-type]
