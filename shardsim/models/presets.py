"""Well-known models, by name."""

from typing import Any

from shardsim.models.architecture import Transformer

QKV = ("q", "k", "v")
GPT: dict[str, Any] = {
    "gated": False,
    "tied": True,
    "layer_norm": True,
    "biases": (*QKV, "out", "up", "down"),
}
MIXED_WINDOWS = "Some layers attend through a sliding window; all are modelled as attending to the start."

_SIZES = ("layers", "width", "heads", "kv_heads", "head_dim", "hidden", "vocab")


def _preset(name: str, *sizes: int, **choices: Any) -> Transformer:
    choices |= zip(_SIZES, sizes, strict=True)
    return Transformer(name=name, **choices)


PRESETS = {
    model.name: model
    for model in (
        _preset("gpt2", 12, 768, 12, 12, 64, 3072, 50257, learned_positions=1024, **GPT),
        _preset("gpt2-xl", 48, 1600, 25, 25, 64, 6400, 50257, learned_positions=1024, **GPT),
        _preset("gpt3-175b", 96, 12288, 96, 96, 128, 49152, 50304, learned_positions=2048, **GPT),
        _preset("llama2-7b", 32, 4096, 32, 32, 128, 11008, 32000),
        _preset("llama2-13b", 40, 5120, 40, 40, 128, 13824, 32000),
        _preset("llama2-70b", 80, 8192, 64, 8, 128, 28672, 32000),
        _preset("llama3-8b", 32, 4096, 32, 8, 128, 14336, 128256),
        _preset("llama3-70b", 80, 8192, 64, 8, 128, 28672, 128256),
        _preset("llama3-405b", 126, 16384, 128, 8, 128, 53248, 128256),
        _preset("mistral-7b", 32, 4096, 32, 8, 128, 14336, 32000, window=4096),
        _preset("mixtral-8x7b", 32, 4096, 32, 8, 128, 14336, 32000, experts=8, experts_per_token=2),
        _preset("mixtral-8x22b", 56, 6144, 48, 8, 128, 16384, 32000, experts=8, experts_per_token=2),
        _preset("qwen2.5-7b", 28, 3584, 28, 4, 128, 18944, 152064, biases=QKV),
        _preset("qwen2.5-72b", 80, 8192, 64, 8, 128, 29568, 152064, biases=QKV),
        _preset("qwen3-8b", 36, 4096, 32, 8, 128, 12288, 151936, head_norms=True),
        _preset(
            "qwen3-30b-a3b",
            48,
            2048,
            32,
            4,
            128,
            768,
            151936,
            head_norms=True,
            experts=128,
            experts_per_token=8,
        ),
        _preset("gemma-7b", 28, 3072, 16, 16, 256, 24576, 256000, tied=True),
        _preset(
            "gemma2-9b",
            42,
            3584,
            16,
            8,
            256,
            14336,
            256000,
            tied=True,
            post_norms=True,
            notes=(MIXED_WINDOWS,),
        ),
    )
}
