"""The public interface. Everything here is `shardsim.<name>`."""

from shardsim.cost.chip_files import chip_of
from shardsim.cost.chips import CHIPS, Chip, Efficiency
from shardsim.cost.estimate import Estimate, estimate
from shardsim.cost.findings import Finding
from shardsim.cost.memory import Memory
from shardsim.errors import CompileError, DeviceError, ShapeError, ShardingError, ShardsimError
from shardsim.explore.diff import Diff, diff
from shardsim.explore.rows import Sweep
from shardsim.explore.search import Found, NothingFits, Suggestions, search, suggest
from shardsim.explore.sweep import sweep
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
from shardsim.runtime.devices import devices_for
from shardsim.runtime.run import blocks, run
from shardsim.verify.check import check, check_all
from shardsim.verify.inputs import random_inputs
from shardsim.verify.report import Report
from shardsim.verify.rule_check import RuleReport, verify_rule
from shardsim.views.show import save, show

__all__ = [
    "CHIPS",
    "Chip",
    "Collective",
    "CompileError",
    "DeviceError",
    "Diff",
    "Efficiency",
    "Estimate",
    "Finding",
    "Found",
    "Graph",
    "Memory",
    "Mesh",
    "NothingFits",
    "Plan",
    "Program",
    "Report",
    "Rule",
    "RuleReport",
    "ShapeError",
    "ShardingError",
    "ShardsimError",
    "Step",
    "Suggestions",
    "Sweep",
    "Tensor",
    "blocks",
    "check",
    "check_all",
    "chip_of",
    "devices_for",
    "diff",
    "estimate",
    "infer",
    "mesh_shapes",
    "predict",
    "random_inputs",
    "register_op",
    "register_rule",
    "run",
    "save",
    "search",
    "show",
    "specs_from_flax",
    "suggest",
    "sweep",
    "trace",
    "verify_rule",
]
