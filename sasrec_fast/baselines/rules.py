"""A model with no network: its scores are those of one simple rule, which the trainer tunes."""

from ..data import Histories
from ..ops.step import Team
from .popularity import PopularityLearner


class RuleLearner(PopularityLearner):
    def begin(self, train: Histories, team: Team | None = None) -> None:
        super().begin(train, team)
        self.item_vectors().zero_()
