"""A transformer's parameters: each one's shape, and the kinds of its dimensions."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import jax
import numpy as np

from shardsim.layout.axes import Shape
from shardsim.models.architecture import Transformer


@dataclass(frozen=True)
class Weight:
    shape: Shape
    dims: str
    start: float | None = None
    """Its first value, if that is not random."""

    def stacked(self, count: int, dim: str) -> "Weight":
        return Weight((count, *self.shape), f"{dim} {self.dims}", self.start)


def weights_of(model: Transformer, scan: bool = True) -> dict[str, Any]:
    """The blocks are one stack to scan over, or else a list."""
    rows = vocab_dim(model)
    weights: dict[str, Any] = {"embed": Weight((model.vocab, model.width), f"{rows} stored")}
    weights["norm"] = _norm(model, model.width)
    if not model.tied:
        weights["head"] = Weight((model.width, model.vocab), f"stored {rows}")
    if model.learned_positions:
        weights["positions"] = Weight((model.learned_positions, model.width), "_ _")
    block = _block(model)
    stack = jax.tree.map(lambda weight: weight.stacked(model.layers, "_"), block)
    return weights | {"blocks": stack if scan else [block] * model.layers}


def vocab_dim(model: Transformer) -> str:
    """An odd vocabulary, such as GPT-2's 50,257, is stored whole, since `jit` takes no uneven shards."""
    return "_" if model.vocab % 8 else "features"


def count_parameters(model: Transformer) -> int:
    return sum(prod(weight.shape) for weight in jax.tree.leaves(weights_of(model)))


def initialise(model: Transformer, seed: int = 0, scan: bool = True) -> Any:
    """Real float32 parameters, on the host, to run a small model with."""
    random = np.random.default_rng(seed)

    def draw(weight: Weight) -> np.ndarray:
        if weight.start is not None:
            return np.full(weight.shape, weight.start, np.float32)
        return random.standard_normal(weight.shape, np.float32) * model.width**-0.5

    return jax.tree.map(draw, weights_of(model, scan))


def _block(model: Transformer) -> dict[str, Any]:
    def linear(name: str, rows: int, columns: int, dims: str) -> dict[str, Weight]:
        bias = {"bias": Weight((columns,), "features" if dims.endswith("features") else "_", 0)}
        return {"kernel": Weight((rows, columns), dims)} | (bias if name in model.biases else {})

    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    sizes = {"q": queries, "k": keys, "v": keys}
    block: dict[str, Any] = {
        name: linear(name, model.width, size, "stored features") for name, size in sizes.items()
    }
    block["out"] = linear("out", queries, model.width, "features stored")
    norms = ["attention_norm", *["mlp_norm"] * (not model.parallel)]
    norms += ["attention_post_norm", "mlp_post_norm"] * model.post_norms
    block |= {name: _norm(model, model.width) for name in norms}
    if model.head_norms:
        block |= {name: _norm(model, model.head_dim) for name in ("q_norm", "k_norm")}
    if not model.experts:
        return block | {"mlp": _mlp(model, linear, model.hidden, "stored")}
    expert = _mlp(model, linear, model.hidden, "expert_stored")
    block["experts"] = {
        name: {"kernel": w["kernel"].stacked(model.experts, "experts")} for name, w in expert.items()
    }
    block["router"] = {"kernel": Weight((model.width, model.experts), "_ _")}
    if model.shared_hidden:
        block["mlp"] = _mlp(model, linear, model.shared_hidden, "stored")
        block["shared_gate"] = {"kernel": Weight((model.width, 1), "_ _")}
    return block


def _mlp(model: Transformer, linear: Callable[..., Any], hidden: int, stored: str) -> dict[str, Any]:
    names = ["up", *["gate"] * model.gated]
    mlp = {name: linear(name, model.width, hidden, f"{stored} features") for name in names}
    return mlp | {"down": linear("down", hidden, model.width, f"features {stored}")}


def _norm(model: Transformer, size: int) -> dict[str, Weight]:
    return {"gain": Weight((size,), "_", 1)} | ({"bias": Weight((size,), "_", 0)} if model.layer_norm else {})
