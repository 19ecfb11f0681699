"""SF-NorMuon, FOAM and their baselines as torch optimizers, and the classes from which a new method is built."""

from optimizers.adam import ADAMW_FALLBACK, SF_ADAMW_FALLBACK, SFAdamW
from optimizers.ademamix import AdEMAMix
from optimizers.amuse import AMUSE
from optimizers.engine.hyperparameters import Beta, Check, Hyperparameters, NonNegativeFloat, PositiveFloat, PositiveInt
from optimizers.engine.iterates import Descent, ScheduleFree
from optimizers.engine.optimizer import MatrixOptimizer
from optimizers.engine.routing import route
from optimizers.engine.rule import BlockSpec, Direction, DirectionInputs, Iterate, IterateHyperparameters, UpdateRule
from optimizers.engine.updates import Update
from optimizers.foam import FOAM
from optimizers.kl_soap import KLSOAP
from optimizers.muon import Muon
from optimizers.normuon import NorMuon
from optimizers.scaling import scale_logits, scale_to_width
from optimizers.sf_foam import SFFOAM
from optimizers.sf_normuon import SFNorMuon
from optimizers.shampoo import Shampoo
from optimizers.soap import SOAP

__all__ = [
    "ADAMW_FALLBACK",
    "AMUSE",
    "FOAM",
    "KLSOAP",
    "SFFOAM",
    "SF_ADAMW_FALLBACK",
    "SOAP",
    "AdEMAMix",
    "Beta",
    "BlockSpec",
    "Check",
    "Descent",
    "Direction",
    "DirectionInputs",
    "Hyperparameters",
    "Iterate",
    "IterateHyperparameters",
    "MatrixOptimizer",
    "Muon",
    "NonNegativeFloat",
    "NorMuon",
    "PositiveFloat",
    "PositiveInt",
    "SFAdamW",
    "SFNorMuon",
    "ScheduleFree",
    "Shampoo",
    "Update",
    "UpdateRule",
    "route",
    "scale_logits",
    "scale_to_width",
]
