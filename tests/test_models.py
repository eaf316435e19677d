import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shardsim as ss
from shardsim import models
from shardsim.models.attention import attention, fused_attention
from shardsim.models.experts import through_experts
from shardsim.models.layouts import Layouts
from shardsim.models.network import Network

TINY = models.Transformer(layers=2, width=16, heads=4, kv_heads=2, head_dim=4, hidden=32, vocab=32)


def config(model_type, layers, width, heads, hidden, vocab, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads}
    return {"model_type": model_type, **sizes, "intermediate_size": hidden, "vocab_size": vocab, **more}


LLAMA = config("llama", 32, 4096, 32, 14336, 128256, num_key_value_heads=8, rope_scaling=None, head_dim=None)
GEMMA3 = {
    "model_type": "gemma3_text",
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_hidden_layers": 34,
}
QWEN_EXPERTS = {"num_key_value_heads": 4, "head_dim": 128, "moe_intermediate_size": 768, "num_experts": 128}


@pytest.mark.parametrize(
    ("content", "preset", "parameters"),
    [
        (LLAMA, "llama3-8b", 8_030_261_248),
        (config("mistral", 32, 4096, 32, 14336, 32000, sliding_window=4096), "mistral-7b", 7_241_732_096),
        (config("mixtral", 32, 4096, 32, 14336, 32000, sliding_window=None), "mixtral-8x7b", 46_702_792_704),
        (config("qwen2", 28, 3584, 28, 18944, 152064, num_key_value_heads=4), "qwen2.5-7b", 7_615_616_512),
        (config("qwen3_moe", 48, 2048, 32, 6144, 151936, **QWEN_EXPERTS), "qwen3-30b-a3b", 30_532_122_624),
        (config("gemma", 28, 3072, 16, 24576, 256000), "gemma-7b", 8_537_680_896),
        (config("gemma2", 42, 3584, 16, 14336, 256000, num_key_value_heads=8), "gemma2-9b", 9_241_705_984),
        (
            {"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12, "n_inner": None},
            "gpt2",
            124_439_808,
        ),
        (config("qwen2_moe", 24, 2048, 16, 5632, 151936, moe_intermediate_size=1408), None, 14_315_784_192),
        ({"model_type": "gemma3", "text_config": GEMMA3, "vision_config": {}}, None, 3_880_263_168),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, "llama2-7b", 6_738_415_616),
        ({"model_type": "chat", "llm_config": {"model_type": "llama"}}, "llama2-7b", 6_738_415_616),
    ],
)
def test_configs_give_the_real_models(content, preset, parameters):
    model = models.load(content)
    assert models.count_parameters(model) == parameters
    assert preset is None or model.replace(name=preset) == models.load(preset)


def test_a_config_is_read_as_it_is_saved(tmp_path):
    text = json.dumps(LLAMA | {"hidden_size": 4096.0, "_name_or_path": "é"}, indent=2, ensure_ascii=False)
    (tmp_path / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert models.load(tmp_path) == models.load(str(tmp_path / "config.json")) == models.load(LLAMA)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("llama3-7b", {}, "Did you mean 'llama3-70b'"),
        ("nowhere/config.json", {}, "Cannot read"),
        (LLAMA | {"model_type": "deepseek_v3"}, {}, "Unknown model_type"),
        ({"hidden_size": 8}, {}, "model_type"),
        (LLAMA | {"hidden_size": None}, {}, "no hidden_size"),
        (LLAMA | {"vocab_size": "many"}, {}, "vocab_size is 'many'"),
        (LLAMA | {"tie_word_embeddings": "no"}, {}, "true or false"),
        (LLAMA | {"num_key_value_heads": 5}, {}, "cannot share"),
        (LLAMA | {"model_type": "mixtral", "num_experts_per_tok": 10**6}, {}, "from 0 to 256"),
        ("mixtral-8x7b", {"sequence": 2**30}, "experts' slots"),
        ("gpt2", {"sequence": 2048}, "learned 1,024 positions"),
        (TINY, {"batch": 0}, "batch is 0"),
        (TINY, {"accumulation": 3}, "3 equal parts"),
        (TINY, {"remat": "ful"}, "Did you mean 'full'"),
        (TINY, {"axes": ("data", "model")}, "'model'"),
        (TINY, {"dtype": "int8"}, "cannot work in int8"),
        (TINY.replace(layers=1000), {"scan": False}, "unrolled layers"),
    ],
)
def test_bad_input(model, options, message):
    with pytest.raises(ss.ShardsimError, match=message):
        models.train_step(model, **{"batch": 8, "sequence": 8} | options)


def test_fused_attention_has_the_values_and_gradients_of_jaxs_own():
    q, k, v = (np.random.default_rng(heads).normal(size=(2, 8, heads, 4)).astype("f4") for heads in (4, 2, 2))

    def graded(attend):
        return jax.jit(jax.value_and_grad(lambda qkv: jnp.sin(attend(*qkv)).sum()))((q, k, -v))

    ours = graded(lambda *qkv: fused_attention(*qkv, jnp.arange(8), 3))
    theirs = graded(lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True, local_window_size=(2, 0)))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), ours, theirs)


def test_each_token_gets_its_own_experts_answers_until_they_are_full():
    x, scores = jnp.ones((1, 4, 1)), jnp.log(jnp.array([[[6, 3, 1], [1, 3, 6], [6, 1, 3], [6, 3, 1]]]))

    def routed(capacity):
        gains = jnp.array([1.0, 10, 100])[:, None, None]
        with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], "data")):
            return jax.jit(
                lambda: through_experts(x, scores, gains.__mul__, 2, capacity, Layouts(["data"]))
            )().ravel()

    np.testing.assert_allclose(routed(3), [4, 70, 34, 4], rtol=1e-5)
    np.testing.assert_allclose(routed(0.75), [4, 70, 34, 0], rtol=1e-5)


def test_a_sharded_accumulated_step_gives_what_a_plain_one_does_on_one_device():
    sizes = {"batch": 4, "sequence": 8, "dtype": "float32"}
    params = models.initialise(TINY)
    zeros = jax.tree.map(np.zeros_like, params)
    state, tokens = {"count": np.int32(0), "mu": zeros, "nu": zeros}, np.arange(32, dtype="i4").reshape(4, 8)
    plain = models.train_step(TINY, **sizes, axes=["data"], remat="none", fused=False)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], "data")):
        _, want_state, want_loss = jax.jit(plain.fn)(params, state, tokens, tokens[::-1])
    step = models.train_step(TINY, **sizes, axes=["fsdp", "sequence", "tensor"], accumulation=2)
    plan = step.predict({"fsdp": 2, "sequence": 2, "tensor": 2})
    _, got_state, got_loss = ss.run(
        plan, params, state, tokens.reshape(2, 2, 8), tokens[::-1].reshape(2, 2, 8)
    )
    assert float(got_loss) == pytest.approx(float(want_loss), rel=1e-5)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), got_state["mu"], want_state["mu"])


def test_decoding_token_by_token_matches_the_whole_forward_pass():
    model, length = TINY.replace(layers=1), 6
    step = models.decode_step(model, batch=4, sequence=length, dtype="float32", axes=["data"])
    params, tokens = models.initialise(model), np.arange(24, dtype="i4").reshape(4, length)
    network, positions = Network(model, Layouts(["data"]), jnp.float32), np.arange(length)

    def whole(params):
        w, x = (
            jax.tree.map(lambda stack: stack[0], params["blocks"]),
            network.embed(params, tokens, positions),
        )
        return network.logits(params, network.block(x, w, positions, lambda *qkv: attention(*qkv, positions)))

    cache, decode = jax.tree.map(lambda kind: np.zeros(kind.shape, "f4"), step.args[1]), jax.jit(step.fn)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], "data")):
        expected = np.argmax(jax.device_get(jax.jit(whole)(params)), -1)
        for position in range(length):
            cache, chosen = jax.device_get(decode(params, cache, tokens[:, position], position))
            np.testing.assert_array_equal(chosen, expected[:, position])


def planned(model="llama3-8b", mesh=None, **options):
    step = models.train_step(model, **{"batch": 64, "sequence": 4096} | options)
    return step.predict(mesh or {"fsdp": 64})


def test_flops_are_six_for_each_weight_and_token_and_remat_trades_them_for_memory():
    plans = [planned(remat=policy) for policy in models.REMAT]
    found = [ss.estimate(plan, "tpu-v5p") for plan in plans]
    weights, scores = 8_030_261_248 - 128256 * 4096, 32 * 4096 * 4096
    assert [each.model_flops for each in found] == pytest.approx(
        [6 * (weights + scores) * 64 * 4096] * 5, rel=1e-3
    )
    assert found[0].flops == found[1].flops < found[2].flops < found[3].flops < found[4].flops
    assert (np.diff([plan.memory.peak for plan in plans]) < 0).all()
    assert not any(plan.findings or plan.unknown for plan in plans)


def test_fused_attention_keeps_the_scores_out_of_memory():
    scores = 32 * 16384 * 16384 * 2
    fused, written = (planned(sequence=16384, fused=fused).memory.peak for fused in (True, False))
    assert fused < scores < written


@pytest.mark.parametrize(
    ("model", "mesh", "options", "sent", "not_sent"),
    [
        ("llama3-8b", {"data": 8}, {}, ("all-reduce", "data"), "all-gather"),
        ("llama3-8b", {"tensor": 8}, {}, ("all-reduce", "tensor"), "reduce-scatter"),
        ("llama3-8b", {"tensor": 8}, {"sequence_parallel": True}, ("reduce-scatter", "tensor"), "all-to-all"),
        ("mixtral-8x7b", {"expert": 8}, {}, ("all-to-all", "expert"), "collective-permute"),
    ],
)
def test_each_layout_sends_what_it_is_known_for(model, mesh, options, sent, not_sent):
    plan = planned(model, mesh, **options)
    largest = {(c.kind, *c.axes) for c in plan.collectives if c.total_bytes > plan.bytes_sent / 50}
    assert sent in largest
    assert not_sent not in {kind for kind, *_ in largest}
    assert not plan.findings


def test_decoding_reads_the_weights_and_the_cache_once():
    plan = models.decode_step("llama3-70b", batch=32, sequence=4096).predict({"tensor": 8})
    found = ss.estimate(plan, ss.CHIPS["h200"].replace(launch_seconds=0))
    reading = plan.memory.arguments / found.chip.memory_bandwidth / found.chip.efficiency.memory
    assert found.bound == "memory"
    assert found.memory_traffic == pytest.approx(reading, rel=0.1)
    assert plan.memory.peak < 1.03 * plan.memory.arguments


def test_null_key_value_heads_mean_one_for_each_head():
    sizes = {key: value for key, value in LLAMA.items() if key != "num_key_value_heads"}
    assert models.load(sizes | {"model_type": "mistral"}).kv_heads == 8
    assert (
        models.load(sizes | {"model_type": "mistral", "num_key_value_heads": None}).kv_heads
        == sizes["num_attention_heads"]
    )
