"""Transformers in plain JAX, from a Hugging Face config.json or a preset's name."""

from shardsim.models.architecture import Transformer
from shardsim.models.hugging_face import load
from shardsim.models.layouts import AXES
from shardsim.models.presets import PRESETS
from shardsim.models.steps import REMAT, Workload, decode_step, train_step
from shardsim.models.weights import count_parameters, initialise

__all__ = [
    "AXES",
    "PRESETS",
    "REMAT",
    "Transformer",
    "Workload",
    "count_parameters",
    "decode_step",
    "initialise",
    "load",
    "train_step",
]
