"""With more instruments than the treatment needs: do they give the same answer?"""

from __future__ import annotations

import numpy as np
from scipy.linalg import null_space
from scipy.stats import chi2

from cme.compute.crossfit import without_each_fold
from cme.designs.two_stage.first_stage import zero_padded
from cme.designs.two_stage.model import TwoStageModel
from cme.features.two_stage.stages import Part
from cme.findings import Finding
from cme.results.instruments import Agreement

LEVEL = 0.01  # sound instruments are marked unreliable this often
COLLINEAR = 1e-6  # of the largest: an instrument with less variance of its own repeats the others


def agreement(model: TwoStageModel) -> Agreement | None:
    """Hansen's J test of the overidentifying restrictions, or None if there are none.

    A mix of instruments that moves no treatment must be uncorrelated with the residuals.
    """
    sums, second_stage = model.sums, model.second_stage
    z = sums.blocks.of(Part.INSTRUMENT, "plain")
    t = sums.blocks.of(Part.TREATMENT, "plain")
    context, gram = sums.exogenous, sums.total

    # The instruments, less what the context says of them, as uncorrelated mixes of the features.
    known = sums.factor(context, 0).solve(without_each_fold(sums.between(context, z)))
    mixes = np.eye(len(z))[:, z] - zero_padded(known, context).mean(axis=0)
    variances, axes = np.linalg.eigh(mixes.T @ gram @ mixes)
    kept = variances > COLLINEAR * np.abs(variances).max()
    mixes = mixes @ axes[:, kept] / np.sqrt(variances[kept])
    if mixes.shape[1] <= t.sum():
        return None
    spare = mixes @ null_space(gram[t] @ mixes)

    # Taking away their balancing weights allows for the error of the fitted model.
    weights = second_stage.balance(gram[sums.model] @ spare / gram[0, 0]).coefficients
    scores = model.scores(model.apply(spare - weights) * model.residuals[:, None])
    solution, _, degrees, _ = np.linalg.lstsq(scores.terms.T, scores.mean)
    statistic = float(solution @ solution)
    return Agreement(statistic, int(degrees), float(chi2.sf(statistic, max(degrees, 1))))


def disagreement(test: Agreement | None) -> list[Finding]:
    if test is None or test.pvalue >= LEVEL:
        return []
    problem = (
        f"The instruments disagree (p = {test.pvalue:.2g}). One of them moves the outcome by "
        "another path, or they move different people with different effects. Fit each alone."
    )
    return [Finding("instruments_disagree", problem)]
