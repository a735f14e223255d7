"""One log's fits, put to work on other rows that were drawn alike."""

from __future__ import annotations

from dataclasses import replace

from cme.compute.design import together
from cme.compute.products import Split
from cme.data.log import Log
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.outcome import StandardOutcome
from cme.nuisance.regression import Regression
from cme.nuisance.support import LogSupports


def borrowed(lender: Nuisances, log: Log) -> Nuisances:
    """The lender's features and models, for a `log` with its encoder and its discrete actions.

    Each row is dealt a fold, and is predicted by the lender's fit for that fold. The residuals and
    the balancing weights are these rows' own. The Gram matrices stay the lender's, so no other
    function of the outcome can be regressed.
    """
    folds = replace(lender.data.folds, codes=log.folds(*lender.data.folds.shape))
    cells = Split(lender.space.cells(log.action), (lender.space.n_cells,))
    design = replace(
        lender.data.design,
        source=log.table.source,
        vectors=lender.space.vectors(log.action),
        classes=cells * folds,
    )
    sample_x = log.encoder(log.sample_frame)
    data = replace(lender.data, log=log, design=design, folds=folds, cells=cells, sample_x=sample_x)

    weights = StandardOutcome.of(log, lender.outcome.column).weights
    query = design.sum(lender.outcome.predictor.held_out, action=log.action, folds=folds)
    together("Predicting the held-out rows", query)
    outcome = replace(
        lender.outcome,
        data=data,
        regression=Regression.of(log, design, by=folds * cells, weights=weights),
        on_sample=query.value.kernel.joined()[log.sample],
        key=object(),
    )
    if propensities := lender.propensities:
        chances = design.sum(propensities.model.held_out, action=log.action, folds=folds)
        together("Predicting the held-out rows", chances)
        on_sample = chances.value.joined()[log.sample]
        propensities = replace(propensities, data=data, on_sample=on_sample)
    supports = LogSupports(
        log, data.space, sample_x, folds, seed=data.settings.seed, lender=lender.support
    )
    return Nuisances(data, outcome, propensities, supports, is_borrowed=True)
