"""Finding the layers of a model, module by module, without changing it."""

from layerswap.find.candidate import Candidate, Site
from layerswap.find.search import find
from layerswap.find.trial import Trial, run_trial

__all__ = ["Candidate", "Site", "Trial", "find", "run_trial"]
