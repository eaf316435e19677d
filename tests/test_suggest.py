import inspect
import json

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import shardsim as ss

MESH = {"data": 4}
PARAMS = {
    "table": jax.ShapeDtypeStruct((1024, 2048), "f4"),
    "layers": [
        {"up": jax.ShapeDtypeStruct((2048, 4096), "f4"), "down": jax.ShapeDtypeStruct((4096, 2048), "f4")}
    ]
    * 2,
}
TOKENS = jax.ShapeDtypeStruct((32, 256), "i4")
OPTIONS = {
    "mesh": MESH,
    "in_specs": ([("table|down", P(None, "data")), ("up", P("data"))], P("data")),
}


def gradient(pin=lambda x: x):
    """With FSDP's layouts alone, the table's split width spreads to the activations."""

    def loss(params, tokens):
        x = pin(params["table"][tokens])
        for w in params["layers"]:
            x = pin(x + jnp.tanh(x @ w["up"]) @ w["down"])
        return jnp.square(x).mean()

    return jax.grad(loss)


def pinned_by_hand():
    return gradient(lambda x: jax.lax.with_sharding_constraint(x, P("data")))


def sent_by_xla(fn):
    return ss.check(ss.predict(fn, PARAMS, TOKENS, **OPTIONS), compare_values=False).bytes_compared[1]


@pytest.fixture(scope="module")
def found():
    return ss.suggest(gradient(), PARAMS, TOKENS, chip="tpu-v5p", **OPTIONS)


def test_suggestions_match_the_usual_constraints_as_xla_measures_them(found):
    before, after = sent_by_xla(gradient()), sent_by_xla(found.fn)
    assert after <= sent_by_xla(pinned_by_hand()) < before / 2
    assert sum(suggestion.saved_bytes for suggestion in found) == pytest.approx(before - after, rel=0.02)


def test_they_are_few_and_point_into_the_function(found):
    lines, first = inspect.getsourcelines(gradient)
    assert 1 <= len(found) <= 2
    for constraint, saved, _ in found:
        assert constraint.source.file == __file__
        assert first < constraint.source.line < first + len(lines)
        assert saved > 0.01 * found.traffic_before
    assert json.loads(json.dumps(found.to_dict()))["suggestions"][0]["saved_bytes"] == found[0].saved_bytes


def test_the_arguments_keep_their_layouts(found):
    assert found.plan.arguments == ss.predict(gradient(), PARAMS, TOKENS, **OPTIONS).arguments
    assert ss.check(found.plan, compare_values=False).layouts_match


def test_a_program_with_nothing_to_save_gets_none():
    found = ss.suggest(
        jnp.matmul,
        TOKENS,
        jax.ShapeDtypeStruct((256, 8), "i4"),
        mesh=MESH,
        chip="tpu-v5p",
        in_specs=(P("data"), P()),
    )
    assert (list(found), found.fn, found.traffic) == ([], jnp.matmul, 0)


def test_bad_input_names_its_fix():
    with pytest.raises(ss.ShardsimError, match="most is 0"):
        ss.suggest(gradient(), PARAMS, TOKENS, chip="tpu-v5p", most=0, **OPTIONS)
    with pytest.raises(ss.ShardsimError, match="jit refuses this program"):
        ss.suggest(gradient(), PARAMS, TOKENS, chip="tpu-v5p", **OPTIONS | {"mesh": {"data": 3}})
