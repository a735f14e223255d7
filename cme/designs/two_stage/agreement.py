"""Do spare instruments, and the values of one instrument, all give the same answer?"""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.linalg import null_space
from scipy.stats import chi2

from cme.compute.crossfit import without_each_fold
from cme.designs.two_stage.first_stage import zero_padded
from cme.designs.two_stage.model import TwoStageModel
from cme.errors import Argument, Message
from cme.features.two_stage.stages import Part
from cme.findings import Finding
from cme.results.instruments import Agreement

LEVEL = 0.01  # sound instruments are marked unreliable this often
COLLINEAR = 1e-6  # of the largest: an instrument with less variance of its own repeats the others
SHOCK_LEVEL = 1e-3  # of the test that rows with one value of the instrument err together
DESIGN_EFFECT = 1.3  # a variance that is too small by less leaves a 95% interval over 91%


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


def shared_shocks(model: TwoStageModel, instrument: np.ndarray) -> list[Finding]:
    """A finding, if rows with the same (n, k) instrument err together, as those of one market do.

    The errors are then too small. Let r be the residuals, summed within any groups. For each of
    the instrument's G values (Σr)² / Σr² should be about 1, and their total χ² on G degrees.
    """
    log = model.log
    values = pd.util.hash_pandas_object(pd.DataFrame(instrument), index=False).to_numpy()
    residuals = pd.Series(log.weights * model.residuals, index=values)
    if log.groups is not None:
        residuals = residuals.groupby([values, log.groups]).sum().droplevel(1)
    shared = residuals[residuals.index.duplicated(keep=False)]
    ratios = (shared.groupby(level=0).sum() ** 2 / (shared**2).groupby(level=0).sum()).dropna()
    if chi2.sf(ratios.sum(), max(len(ratios), 1)) >= SHOCK_LEVEL:
        return []
    if ratios.sum() < DESIGN_EFFECT * len(ratios):
        return []
    problem = Message(
        "Rows with the same value of the instrument have outcomes that err together, so the "
        "interval is too narrow. If the instrument is set for a whole market, region or day, pass "
        "that as ",
        Argument("groups"),
        ". If not, it may move the outcome by another path.",
    )
    return [Finding("shared_shocks", problem)]
