"""The `mesh` fixture. pytest loads this for every run, so it has no hooks and imports nothing heavy."""

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    import jax


@pytest.fixture
def mesh(request: pytest.FixtureRequest) -> "jax.sharding.Mesh":
    """A JAX mesh that needs no XLA_FLAGS: x=2,y=4, or each shape given to `shardsim.testing.over_meshes`."""
    from shardsim.testing import make_mesh

    return make_mesh(getattr(request, "param", "x=2,y=4"))
