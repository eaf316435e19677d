"""Reads a Hugging Face config.json."""

import os
from collections.abc import Mapping
from typing import Any

from shardsim.errors import ShardsimError, unknown
from shardsim.files import path_of, read_object
from shardsim.models.architecture import Transformer, require_count
from shardsim.models.presets import GPT, MIXED_WINDOWS, PRESETS, QKV

ModelLike = Transformer | str | os.PathLike[str] | Mapping[str, Any]

# Saved configs leave out whatever equals the defaults of their class in `transformers`.
_GEMMA = {"tied": True, "head_dim": 256, "vocab": 256000}
_GEMMA2 = _GEMMA | {"post_norms": True, "kv_heads": 4, "notes": (MIXED_WINDOWS,)}
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"kv_heads": 8},
    "mixtral": {"kv_heads": 8, "experts": 8, "experts_per_token": 2},
    "qwen2": {"biases": QKV},
    "qwen2_moe": {"biases": QKV, "experts": 60, "experts_per_token": 4, "shared_hidden": 5632},
    "qwen3": {"head_norms": True, "head_dim": 128},
    "qwen3_moe": {"head_norms": True, "experts": 128, "experts_per_token": 8},
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA2 | {"head_norms": True, "heads": 8, "vocab": 262208},
    "gpt2": GPT | {"learned_positions": 1024, "vocab": 50257},
}
# A whole config always states its sizes. One that is nested in another leaves out these too.
_SEVEN_B = {"layers": 32, "width": 4096, "heads": 32, "vocab": 32000}
_SMALL_GEMMA = {"layers": 26, "width": 2304, "heads": 8, "hidden": 9216}
_NESTED_SIZES: dict[str, dict[str, int]] = {
    "llama": _SEVEN_B | {"hidden": 11008},
    "mistral": _SEVEN_B | {"hidden": 14336},
    "qwen2": _SEVEN_B | {"hidden": 22016, "vocab": 151936},
    "gemma": {"layers": 28, "width": 3072, "heads": 16, "hidden": 24576},
    "gemma2": _SMALL_GEMMA,
    "gemma3_text": _SMALL_GEMMA,
}
_NESTS = ("text_config", "llm_config", "language_config")
_ALIASES = {
    **dict.fromkeys(("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"), "qwen2"),
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
}
_KEYS = {
    "layers": ("num_hidden_layers", "n_layer"),
    "width": ("hidden_size", "n_embd"),
    "heads": ("num_attention_heads", "n_head"),
    "kv_heads": ("num_key_value_heads",),
    "head_dim": ("head_dim",),
    "hidden": ("moe_intermediate_size", "intermediate_size", "n_inner"),
    "vocab": ("vocab_size",),
}
_KEYS_IF_USED = {
    "experts": ("num_local_experts", "num_experts"),
    "experts_per_token": ("num_experts_per_tok",),
    "shared_hidden": ("shared_expert_intermediate_size",),
    "learned_positions": ("n_positions",),
}


def load(model: ModelLike) -> Transformer:
    """From a preset's name, a config.json, a folder that holds one, or its content as a dict."""
    if isinstance(model, Transformer):
        return model
    if isinstance(model, Mapping):
        return _from_config(model, "")
    if not isinstance(model, str | os.PathLike):
        raise ShardsimError(f"{model!r} is not a model. Give a preset's name, or the path of a config.json.")
    path = path_of(model)
    if str(model).lower() in PRESETS and not os.path.exists(path):
        return PRESETS[str(model).lower()]
    if not (os.path.exists(path) or path.suffix == ".json"):
        raise ShardsimError(
            f"{unknown('model', str(model), PRESETS)} Or download its config.json and give the path."
        )
    path = path / "config.json" if path.is_dir() else path
    content = read_object(path, "a Hugging Face config.json")
    try:
        return _from_config(content, "" if path.stem == "config" else path.stem)
    except ShardsimError as error:
        raise ShardsimError(f"In {path}: {error}") from None


def _from_config(content: Mapping[str, Any], name: str) -> Transformer:
    nested: Any = next((content[key] for key in _NESTS if isinstance(content.get(key), Mapping)), {})
    levels = content, nested
    config = {key: value for level in levels for key, value in level.items() if value is not None}
    if "model_type" not in config:
        raise ShardsimError(f'There is no "model_type". Add one of: {", ".join(_FAMILIES)}.')
    family = _ALIASES.get(str(config["model_type"]), str(config["model_type"]))
    if family not in _FAMILIES:
        raise ShardsimError(f"{unknown('model_type', family, _FAMILIES)} Or describe it as a Transformer.")
    if config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1:
        raise ShardsimError(
            "All layers must have experts, or none. Remove mlp_only_layers and decoder_sparse_step."
        )

    fields: dict[str, Any] = {"name": name or family} | _FAMILIES[family]
    if nested.get("model_type"):
        fields |= _NESTED_SIZES.get(family, {})
    if (nested or content).get("num_key_value_heads", 0) is None:  # null means one for each head
        fields.pop("kv_heads", None)
    for field, keys in (_KEYS | {f: k for f, k in _KEYS_IF_USED.items() if f in fields}).items():
        if key := next((key for key in keys if key in config), None):
            fields[field] = _count(config, key)
    _require(fields, "layers", "width", "heads", "vocab")
    fields.setdefault("kv_heads", fields["heads"])
    fields.setdefault("head_dim", fields["width"] // fields["heads"])
    if family == "gpt2":
        fields.setdefault("hidden", 4 * fields["width"])
    _require(fields, "hidden")

    fields["tied"] = _flag(config, "tie_word_embeddings", fields.get("tied", False))
    biases = (*QKV, "out") * _flag(config, "attention_bias") + ("gate", "up", "down") * _flag(
        config, "mlp_bias"
    )
    fields["biases"] = biases or fields.get("biases", ())
    notes = [*fields.get("notes", ()), *[MIXED_WINDOWS] * _flag(config, "use_sliding_window")]
    notes += ["Only the text model is built."] * ("vision_config" in content)
    notes += ["The weights are modelled unquantised."] * ("quantization_config" in config)
    if family in ("mistral", "mixtral") and "sliding_window" in config:
        fields["window"] = _count(config, "sliding_window")
    fields["notes"] = tuple(notes)
    return Transformer(**fields)


def _count(config: Mapping[str, Any], key: str) -> int:
    count = config[key]
    count = int(count) if isinstance(count, float) and count.is_integer() else count
    require_count(count, key)
    return count


def _flag(config: Mapping[str, Any], key: str, default: bool = False) -> bool:
    flag = config.get(key, default)
    if flag not in (True, False):
        raise ShardsimError(f"{key} is {flag!r}; give true or false.")
    return bool(flag)


def _require(fields: Mapping[str, Any], *names: str) -> None:
    for name in names:
        if name not in fields:
            raise ShardsimError(
                f"There is no {' or '.join(_KEYS[name])}. Use the config.json as it was downloaded."
            )
