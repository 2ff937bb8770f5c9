"""SASRec's rivals, and SASRec itself without our kernels. All train in stock PyTorch."""

from ..model.learner import Learner
from ..signals.rules import RULES
from .caser import CaserLearner
from .gru import GruLearner
from .gru4rec import Gru4RecLearner
from .popularity import PopularityLearner
from .reference import ReferenceLearner
from .rules import RuleLearner
from .tuned import TunedLearner

LEARNERS: dict[str, type[Learner]] = {
    "reference": ReferenceLearner,
    "gru4rec": Gru4RecLearner,
    "gru": GruLearner,
    "caser": CaserLearner,
    "popularity": PopularityLearner,
    **dict.fromkeys(RULES, RuleLearner),
}

__all__ = ["LEARNERS", "TunedLearner"]
