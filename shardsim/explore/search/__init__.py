"""Chooses meshes, layouts and constraints, with the rules and costs that `predict` and `estimate` use."""

from shardsim.explore.search.answer import Found
from shardsim.explore.search.searching import NothingFits, search
from shardsim.explore.search.suggesting import Suggestions, suggest

__all__ = ["Found", "NothingFits", "Suggestions", "search", "suggest"]
