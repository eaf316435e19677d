"""Checks a sharding rule against its function, on every layout of some small meshes."""

from shardsim.verify.rule_check.report import Counterexample, RuleReport
from shardsim.verify.rule_check.verify import verify_rule

__all__ = ["Counterexample", "RuleReport", "verify_rule"]
