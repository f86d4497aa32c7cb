"""Demo models and data."""

from .data import LibrarySource, RandomClassification, RandomRegression
from .fusion import BiasDropoutAdd, BiasDropoutAddNorm, BiasReluDropout, NormSigmoid, Targets, targets_with
from .models import GPT, MLP, token_cross_entropy

__all__ = [
    "GPT",
    "MLP",
    "BiasDropoutAdd",
    "BiasDropoutAddNorm",
    "BiasReluDropout",
    "LibrarySource",
    "NormSigmoid",
    "RandomClassification",
    "RandomRegression",
    "Targets",
    "targets_with",
    "token_cross_entropy",
]
