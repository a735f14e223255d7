"""The models of one study given the context, and the check that a user's column owes them nothing.

Labels or a ranking that were made from the outcomes, or from predictions that were fitted to them,
would show differences that are not there.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from cme.data.columns import ColumnLike
from cme.data.subgroups import Subgroups
from cme.estimation.arms import Arms
from cme.estimation.levels import Pair
from cme.findings import Finding
from cme.learning.personal.derived import (
    OutcomeTraces,
    labels_from_predictions,
    ranking_from_predictions,
)
from cme.learning.personal.pair import PersonalEffects
from cme.learning.personal.quantiles import ArmDistribution, ConditionalOutcomes
from cme.nuisance.nuisances import Nuisances
from cme.results.estimate import Estimate


@dataclass(eq=False)
class PersonalModels:
    """Each model is fitted on first use, and kept. The keys number the columns of y."""

    effects: dict[tuple[int, Pair], PersonalEffects] = field(default_factory=dict)
    outcomes: dict[int, ConditionalOutcomes] = field(default_factory=dict)

    def effect(
        self, nuisances: Nuisances, pair: Pair, average: Callable[[], Estimate]
    ) -> PersonalEffects:
        """The effect given the context. It is centred on the effect that `average` gives."""
        key = nuisances.outcome.column, pair
        if key not in self.effects:
            self.effects[key] = PersonalEffects(nuisances, pair, average())
        return self.effects[key]

    def distribution(self, nuisances: Nuisances, code: int) -> ArmDistribution:
        """The outcome's distribution given the context, under the level with this code."""
        column = nuisances.outcome.column
        if column not in self.outcomes:
            self.outcomes[column] = ConditionalOutcomes.fit(nuisances)
        return self.outcomes[column][code]

    def check_labels(self, subgroups: Subgroups, arms: Arms) -> list[Finding]:
        """A finding, if the labels follow the `arms`' outcomes or scores, or any prediction."""
        if findings := OutcomeTraces.of(arms).in_labels(subgroups.codes):
            return findings
        fits = list(self.effects.values())
        return labels_from_predictions(subgroups.column, subgroups.codes, fits)

    def check_ranking(self, column: ColumnLike, priority: np.ndarray, arms: Arms) -> list[Finding]:
        """The same for a ranking: the user's `column`, and its (n,) numbers `priority`."""
        if findings := OutcomeTraces.of(arms).in_ranking(priority):
            return findings
        return ranking_from_predictions(column, priority, list(self.effects.values()))
