"""Each of these fails if JAX changes a private name that shardsim relies on."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.extend import core
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from shardsim import private


def test_no_other_module_names_anything_private():
    package = Path(private.__file__).parent
    naming = [
        x.name
        for x in package.rglob("*.py")
        if re.search(r"\bjax\._[a-z]|jaxlib\b.*import", x.read_text("utf-8"))
    ]
    assert naming == ["private.py"]


def test_the_jaxpr_names_are_the_public_ones():
    assert (private.Literal, private.jaxprs_in_params) == (core.Literal, core.jaxprs_in_params)


def test_new_devices_can_be_made_late_and_refuse_uneven_arrays():
    jax.devices()
    mesh = Mesh(private.new_cpu_devices(3), "x")
    with pytest.raises(private.IndivisibleError):
        NamedSharding(mesh, P("x")).shard_shape((4,))


def test_the_users_threshold_for_caching_is_raised_and_restored():
    before = jax.config.jax_persistent_cache_min_compile_time_secs
    with private.nothing_cached():
        assert jax.config.jax_persistent_cache_min_compile_time_secs == float("inf")
    assert jax.config.jax_persistent_cache_min_compile_time_secs == before


def test_a_primitive_written_in_jax_gives_up_its_definition():
    mlir.register_lowering(doubling := core.Primitive("doubling"), mlir.lower_fun(jnp.exp2, False))
    assert private.definition_on_cpu(doubling) == (jnp.exp2, False)
    assert private.definition_on_cpu(jax.lax.add_p) is None


def test_a_ragged_product_gives_up_its_definition():
    x, w, sizes = jnp.arange(12.0).reshape(4, 3), jnp.arange(12.0).reshape(2, 3, 2), jnp.array([1, 3])
    (equation,) = jax.make_jaxpr(jax.lax.ragged_dot)(x, w, sizes).eqns
    definition, differs_elsewhere = private.definition_on_cpu(equation.primitive)
    assert differs_elsewhere
    assert (definition(x, w, sizes, **equation.params) == jax.lax.ragged_dot(x, w, sizes)).all()


def test_a_shard_map_forgets_the_mesh_that_it_was_traced_under():
    total = jax.shard_map(lambda x: jax.lax.psum(x, "x"), in_specs=P("x"), out_specs=P())
    for size in (2, 4):
        with jax.sharding.use_abstract_mesh(mesh := AbstractMesh((size,), ("x",), (AxisType.Auto,))):
            assert jax.eval_shape(lambda x: total(x), jax.ShapeDtypeStruct((8,), "f4")).shape == (8 // size,)
        private.make_shard_maps_forget(mesh)


def test_static_names_become_positions():
    assert tuple(private.static_argnums_of(jax.jit(lambda x, n: x * n, static_argnames="n"))) == (1,)
