"""Element types, under NumPy's names and HLO's short ones."""

import functools
import re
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


@functools.cache
def as_dtype(dtype: Any) -> DType:
    name = dtype
    if isinstance(dtype, str):
        # NumPy would read "i8" as eight bytes; here, as in JAX's types, it is eight bits.
        name = re.sub(r"^(bf|[fisuc])(?=\d)", lambda prefix: _LONG[prefix[0]], dtype)
    elif dtype is not None and is_key(dtype):
        return dtype
    try:
        found = np.dtype(name)
    except TypeError:
        found = np.dtype(object)
    if not (jnp.issubdtype(found, jnp.number) or found in (np.bool_, jax.dtypes.float0)):
        raise ShardsimError(unknown("dtype", dtype, _COMMON))
    return found


def is_key(dtype: DType) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def short_name(dtype: DType) -> str:
    return re.sub(r"^[a-z]+(?=\d)", lambda word: _SHORT.get(word[0], word[0]), str(dtype))
