"""Rules: which layers get which formula."""

from layerswap.rules.load import load_rules
from layerswap.rules.match import Candidate, Match, Neighbour
from layerswap.rules.misses import nearest_misses
from layerswap.rules.rule import KEEP, Keep, Rule
from layerswap.rules.shipped import shipped_sets

__all__ = [
    "KEEP",
    "Candidate",
    "Keep",
    "Match",
    "Neighbour",
    "Rule",
    "load_rules",
    "nearest_misses",
    "shipped_sets",
]
