"""Runs pytest as a user would, in a process of its own, with the plugin found by its entry point."""

import os
import subprocess
import sys
import textwrap


def run_pytest(folder, source):
    (folder / "test_user.py").write_text(textwrap.dedent(source))
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("XLA_", "JAX_", "PYTEST_"))}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        "--disable-plugin-autoload",
        "-p",
        "shardsim",
    ]
    return subprocess.run(
        command, cwd=folder, env=inherited, capture_output=True, text=True, timeout=120
    ).stdout


def test_a_run_that_does_not_use_it_is_left_alone(tmp_path):
    printed = run_pytest(
        tmp_path,
        """
        import os, sys
        import pytest

        @pytest.fixture
        def mesh():
            return "a finite-element mesh"

        def test_nothing_is_imported_or_set(request, mesh):
            assert mesh == "a finite-element mesh"
            loaded = sorted(name for name in sys.modules if name.startswith(("shardsim", "jax", "numpy")))
            assert loaded == ["shardsim", "shardsim.pytest_plugin"]
            assert not [name for name in os.environ if name.startswith(("XLA_", "JAX_"))]
            plugins = request.config.pluginmanager
            assert plugins.get_hookcallers(plugins.get_plugin("shardsim")) == []
        """,
    )
    assert "1 passed" in printed, printed


def test_meshes_work_after_jax_has_started_and_failures_are_short(tmp_path):
    printed = run_pytest(
        tmp_path,
        """
        import jax
        import shardsim as ss
        from shardsim.testing import assert_no_all_gather, over_meshes

        BEFORE = jax.devices()

        @over_meshes("4x1", "1x4")
        def test_softmax(mesh):
            assert mesh.size == 4 and jax.devices() == BEFORE
            assert_no_all_gather(ss.infer("softmax", "8/x,8/y", mesh=mesh))
        """,
    )
    assert "1 failed, 1 passed" in printed, printed
    assert "test_softmax[x=1,y=4]" in printed and "Expected no all-gather on mesh x=1,y=4" in printed
    assert "testing.py" not in printed
