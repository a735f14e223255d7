"""A quick stand-in for the kernel's search: curves and surfaces that residuals plainly show."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cme.compute.design import Design, together
from cme.compute.ridge import Ridge
from cme.features.search.rounds import SEARCHED_COLUMNS
from cme.features.search.sample import SearchSample
from cme.features.search.screens import plain_patterns
from cme.features.terms import TermFeatures
from cme.nuisance.nuisances import Nuisances

HARMLESS_SHARE = 0.03  # of the residual variance: a smaller pattern biases by under an error
SCREENED_ROWS = 4_000  # enough to show a pattern of that size


@dataclass(frozen=True, eq=False)
class PatternScreen:
    """Screens residuals on some `rows` of a log, whose contexts `sample` holds, and fits what it
    finds to all the rows."""

    nuisances: Nuisances
    sample: SearchSample
    rows: np.ndarray

    @classmethod
    def of(cls, nuisances: Nuisances) -> PatternScreen | None:
        """The screen for a log. There is none if no column varies, or in an experiment, where what
        the model misses costs no bias."""
        log = nuisances.log
        if log.randomized or log.propensity is not None:
            return None
        usable = np.flatnonzero(nuisances.outcome.seen[log.sample])
        if log.unnamed_groups is not None:  # a group's rows share their noise
            _, first_of_each = np.unique(log.unnamed_groups[log.sample[usable]], return_index=True)
            usable = usable[np.sort(first_of_each)]
        usable = usable[:SCREENED_ROWS]
        x = nuisances.data.sample_x[usable].astype(np.float32)
        varying = np.flatnonzero(np.ptp(x, axis=0))
        searched = np.setdiff1d(varying, list(log.encoder.keys.values()))
        if not len(searched):
            return None
        sample = SearchSample.of(x, searched[:SEARCHED_COLUMNS], n_context=x.shape[1], groups=None)
        return cls(nuisances, sample, rows=log.sample[usable])

    def fit(self, residuals: np.ndarray) -> np.ndarray | float | None:
        """The ridge fit, (n,), of the residuals to the patterns that they show, or 0 if they show
        none. It is None if a pattern that matters is left even after that fit."""
        terms, _ = plain_patterns(self.sample, residuals[self.rows])
        if not terms:
            return 0.0
        data = self.nuisances.data
        featurizer = replace(data.design.featurizer, features=TermFeatures(terms))
        design = Design(data.design.source, featurizer, budget=data.settings.budget)
        gram = design.gram(1.0 * self.nuisances.outcome.seen)
        cross = design.cross(residuals[:, None])
        together("Fitting a pattern", gram, cross)
        coefficients = Ridge.factor(gram.value, penalty=1.0).solve(cross.value)
        fitted = design.apply(coefficients).value.joined()[:, 0]
        _, share_left = plain_patterns(self.sample, (residuals - fitted)[self.rows])
        return fitted if share_left < HARMLESS_SHARE else None
