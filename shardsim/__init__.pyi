# The public interface. `__init__.py` reads this file, and imports each name when it is first used.

from . import models, testing
from .cost.chip_files import chip_of
from .cost.chips import CHIPS, Chip, Efficiency
from .cost.estimate import Estimate, estimate
from .cost.findings import Finding
from .cost.memory import Memory
from .errors import CompileError, DeviceError, ShapeError, ShardingError, ShardsimError
from .explore.diff import Diff, diff
from .explore.rows import Sweep
from .explore.search import Found, NothingFits, Suggestions, search, suggest
from .explore.sweep import sweep
from .layout.mesh import Mesh, mesh_shapes
from .layout.tensor import Tensor
from .planning.infer import infer
from .planning.plan import Plan
from .planning.predict import predict
from .planning.step import Collective, Step
from .program.flax_specs import specs_from_flax
from .program.graph import Program
from .program.handmade import Graph
from .program.tracing import trace
from .rules.named import register_op
from .rules.registry import register_rule
from .rules.rule import Rule
from .runtime.devices import devices_for
from .runtime.run import blocks, run
from .verify.check import check, check_all
from .verify.inputs import random_inputs
from .verify.report import Report
from .verify.rule_check import RuleReport, verify_rule
from .views.show import save, show

__version__: str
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
    "models",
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
    "testing",
    "trace",
    "verify_rule",
]
