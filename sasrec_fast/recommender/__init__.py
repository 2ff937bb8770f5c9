"""A model in the user's own ids: fitting it, storing it and recommending with it."""

from .interface import Recommender
from .live import LiveModel
from .reasons import Explanation
from .recommendations import Attention, Recommendation, Recommendations, UserLists
from .replacing import WorseModelError, roll_back
from .source import UnknownItemsWarning

__all__ = [
    "Attention",
    "Explanation",
    "LiveModel",
    "Recommendation",
    "Recommendations",
    "Recommender",
    "UnknownItemsWarning",
    "UserLists",
    "WorseModelError",
    "roll_back",
]
