"""The public interface. Everything here is `shardsim.<name>`."""

from shardsim.errors import DeviceError, ShapeError, ShardingError, ShardsimError
from shardsim.layout.mesh import Mesh, mesh_shapes
from shardsim.layout.tensor import Tensor
from shardsim.planning.infer import infer
from shardsim.planning.plan import Plan
from shardsim.planning.predict import predict
from shardsim.planning.step import Collective, Step
from shardsim.program.flax_specs import specs_from_flax
from shardsim.program.graph import Program
from shardsim.program.handmade import Graph
from shardsim.program.tracing import trace
from shardsim.rules.named import register_op
from shardsim.rules.registry import register_rule
from shardsim.rules.rule import Rule
from shardsim.runtime.run import blocks, run

__all__ = [
    "Collective",
    "DeviceError",
    "Graph",
    "Mesh",
    "Plan",
    "Program",
    "Rule",
    "ShapeError",
    "ShardingError",
    "ShardsimError",
    "Step",
    "Tensor",
    "blocks",
    "infer",
    "mesh_shapes",
    "predict",
    "register_op",
    "register_rule",
    "run",
    "specs_from_flax",
    "trace",
]
