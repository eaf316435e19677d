import os
import subprocess
import sys

import numpy as np
import pytest

import shardsim as ss


def python(code, **environment):
    plain = {
        name: value for name, value in os.environ.items() if name not in ("XLA_FLAGS", "JAX_NUM_CPU_DEVICES")
    }
    done = subprocess.run(
        [sys.executable, "-c", code], env=plain | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_inferring_starts_no_backend_and_checking_changes_no_setting(tmp_path):
    code = """
import sys, shardsim as ss
assert "jax" not in sys.modules
import jax
from jax._src import xla_bridge
jax.config.update("jax_persistent_cache_min_compile_time_secs", 1e-9)
before = dict(jax.config.values)
step = ss.infer("matmul", "i64[4,6/x]", "i64[6,8/y]", mesh={"x": 2, "y": 4}, policy="xla")
x = jax.ShapeDtypeStruct((8,), "float32")
plan = ss.predict(lambda x: x * 2, x, mesh={"x": 2}, in_specs=jax.P("x"))
assert not xla_bridge.backends_are_initialized()
assert len(jax.devices()) == 1
assert [ss.check(plan).values_compared for _ in range(2)] == [2, 2]
assert jax.config.values == before and len(jax.devices()) == 1
print(ss.check(step).devices)
"""
    (scratch := tmp_path / "tmp").mkdir()
    cache = tmp_path / "cache"
    printed = python(code, JAX_PLATFORMS="cpu", JAX_COMPILATION_CACHE_DIR=str(cache), TMPDIR=str(scratch))
    assert printed == "8 virtual CPU devices"
    assert [*cache.glob("*"), *scratch.iterdir()] == []


def test_forced_host_devices_are_used():
    code = "import shardsim as ss; print(ss.devices_for(ss.Mesh({'x': 6})).description)"
    flags = "--xla_force_host_platform_device_count=6"
    assert python(code, JAX_PLATFORMS="cpu", XLA_FLAGS=flags) == "6 forced host CPU devices"


def test_process_ids_choose_the_devices():
    step = ss.infer("relu", "6/x", mesh=ss.Mesh({"x": 3}, process_ids=[5, 0, 2]))
    (out,) = ss.run(step, np.arange(6, dtype=np.float32))
    assert {shard.device.id: shard.data[0].item() for shard in out.addressable_shards} == {5: 0, 0: 2, 2: 4}


def test_a_mesh_too_large_for_the_cpu_is_inferred_but_not_run():
    step = ss.infer("sum", "65536/x", mesh={"x": 65536})
    assert step.outputs[0].partial == ("x",)
    for attempt in (lambda: ss.run(step, np.zeros(65536, np.float32)), lambda: ss.check(step)):
        with pytest.raises(ss.DeviceError, match=r"65,536 devices.*smaller mesh"):
            attempt()
