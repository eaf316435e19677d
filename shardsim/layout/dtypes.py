"""Element types, under NumPy's names and HLO's short ones."""

import functools
import re
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shardsim.errors import ShardsimError, unknown

DType = Any
"""A NumPy dtype, or one of JAX's own such as a random key's."""

_LONG = {"f": "float", "bf": "bfloat", "i": "int", "s": "int", "u": "uint", "c": "complex"}
_SHORT = {long: short for short, long in _LONG.items() if short != "s"}
_COMMON = ("f32", "bf16", "f16", "f64", "i32", "i64", "u32", "bool", "float32", "bfloat16", "int32")
_KEYS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}
_ALIASES = {"pred": "bool", "half": "float16", "single": "float32", "double": "float64"}


def as_dtype(dtype: Any) -> DType:
    found = _dtype_of(dtype) if isinstance(dtype, Hashable) else None
    if found is None:
        raise ShardsimError(unknown("dtype", dtype, _COMMON))
    return found


@functools.cache
def _dtype_of(dtype: Any) -> DType | None:
    if isinstance(dtype, str):
        return jax.random.key_dtype(_KEYS[dtype]) if dtype in _KEYS else _named(dtype)
    try:
        found = dtype if dtype is None or is_key(dtype) else np.dtype(dtype)
    except (TypeError, ValueError):
        return None
    return _named(found.name) if isinstance(found, np.dtype) and found != jax.dtypes.float0 else found


def _named(name: str) -> DType | None:
    """NumPy's own codes are not read: its "i8" is eight bytes, and here, as in JAX's types, eight bits."""
    name = re.sub(r"^(bf|[fisuc])(?=\d)", lambda prefix: _LONG[prefix[0]], _ALIASES.get(name, name))
    name = re.sub(r"^(float\d)(?=e)", r"\1_", name)  # HLO's f8e4m3fn
    if name in ("float", "int", "complex") or isinstance(getattr(jnp, name, None), type(jnp.float32)):
        return np.dtype(name.rstrip("_"))
    return None


def is_key(dtype: DType) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def short_name(dtype: DType) -> str:
    return re.sub(r"^[a-z]+(?=\d)", lambda word: _SHORT.get(word[0], word[0]), str(dtype))
