"""The sizes and choices that tell one decoder-only transformer from another."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from shardsim.errors import ShardsimError

LARGEST = 2**31 - 1
_MOST_VISITED = 256
"""Each expert that a token visits is picked by ops of its own."""


@dataclass(frozen=True, kw_only=True)
class Transformer:
    name: str = "transformer"
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    hidden: int
    """Of the MLP, or of each expert."""
    vocab: int
    gated: bool = True
    """The MLP has three matrices and a SiLU, not two and a GELU."""
    tied: bool = False
    """The embedding table also makes the logits."""
    parallel: bool = False
    """Attention and the MLP read the same input."""
    experts: int = 0
    experts_per_token: int = 0
    shared_hidden: int = 0
    """Of an expert that every token visits."""
    learned_positions: int = 0
    """The rows of a position table. Without one, positions are rotary."""
    window: int = 0
    """How far back attention reaches, if not to the start."""
    layer_norm: bool = False
    """Norms subtract the mean and add a bias, where RMS norms do neither."""
    post_norms: bool = False
    head_norms: bool = False
    biases: tuple[str, ...] = ()
    """The matrices that have one, among q, k, v, out, gate, up and down."""
    notes: tuple[str, ...] = ()
    """Where this differs from the model that it stands for."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is int:
                require_count(getattr(self, field.name), field.name, least=int(field.default != 0))
        require_count(self.experts_per_token, "The number of experts for each token", 0, _MOST_VISITED)
        if self.heads % self.kv_heads:
            raise ShardsimError(
                f"{self.heads} heads cannot share {self.kv_heads} key-value heads; give a divisor."
            )
        if self.head_dim % 2 and not self.learned_positions:
            raise ShardsimError(
                f"Rotary positions turn pairs of features; head_dim {self.head_dim} must be even."
            )
        if not bool(self.experts) <= self.experts_per_token <= self.experts:
            raise ShardsimError(
                f"Tokens visit {self.experts_per_token} of {self.experts} experts; give 1 to all."
            )

    def replace(self, **changes: Any) -> "Transformer":
        return dataclasses.replace(self, **changes)


def require_count(count: object, what: str, least: int = 1, most: int = LARGEST) -> None:
    if isinstance(count, bool) or not isinstance(count, int) or not least <= count <= most:
        raise ShardsimError(f"{what} is {count!r}; give a whole number from {least} to {most:,}.")
