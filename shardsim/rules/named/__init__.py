"""The ops that `infer` knows by name. Each is one plain JAX function and one rule."""

from shardsim.rules.named import arithmetic, movement, products
from shardsim.rules.named.registry import NAMED_OPS, NamedOp, named_op, register_op

__all__ = ["NAMED_OPS", "NamedOp", "arithmetic", "movement", "named_op", "products", "register_op"]
