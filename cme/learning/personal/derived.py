"""Labels that were made from the logged outcomes, or from our own scores or predictions of them.

Groups cut by those differ even when the effect does not. An array carries no record of its origin,
so such labels are recognised by their shape.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import chdtrc
from scipy.stats import rankdata
from sklearn.tree import DecisionTreeClassifier

from cme.compute.blocks import groups_of
from cme.data.columns import ColumnLike
from cme.estimation.counterfactual import Counterfactual
from cme.features.terms import column_products
from cme.findings import Finding, announce
from cme.learning.personal.pair import PersonalEffects

NEAR = 20  # of a label's rows, the nearest to its edge; enough to tell how dense it is there
SURPRISE = 12.0  # nats against a chance edge; many labels and predictions are tried
DENSE = 0.5  # of a label's density over its range: a cut keeps it to the edge, and a column fades
CLOSE = 0.7  # of the variance of the predictions' ranks that the best such labels would explain
COMPARED_ROWS = 10_000  # of the log, on which labels are compared with predictions
ESTABLISHED = 0.01  # below this p-value, predictions that follow a column do so for a reason
QUANTILES = 0.25, 0.5, 0.75  # at which a ranking is cut into labels
TRACE = 0.002  # a p-value: labels that show less of the predictions take little bias from them
KNOTS = 5  # of a curve in a prediction's ranks
OTHER_COLUMNS = 30  # that are tried against such a curve
MISFIT = 0.05  # of what such a curve explains: the columns may add this much to its shape
EXACT = 1e-4  # a share of variance that is rounding
MOST_COLUMNS = 500  # a wider context is not tested for a linear ranking, for time

FROM_OUTCOME = (
    "These labels or priorities seem to be made from the rows' own outcomes, as an estimate's "
    "scores are, so they will show differences that are not there. Use only what was known "
    "before the treatment, or ranking() with no `by`."
)
WARNING = (
    "These {} seem to be made from this fit's own predictions, which have seen the rows' outcomes, "
    "so they will show differences that are not there. Use ranking() with no `by`, which judges "
    "predictions on held-out rows. If they come from the context alone, ask before you predict."
)


@dataclass(frozen=True, eq=False)
class OutcomeTraces:
    """What labels made from the outcome would follow, on some logged `rows`.

    `x` and `y` are their contexts and outcomes. `scores` holds an effect's and its two arms', and
    `noise` is the part of the effect's that is weight × residual.
    """

    rows: np.ndarray
    x: np.ndarray
    y: np.ndarray
    scores: list[np.ndarray]
    noise: np.ndarray

    @classmethod
    def of(cls, arms: Sequence[Counterfactual]) -> OutcomeTraces:
        outcome, data = arms[0].nuisances.outcome, arms[0].nuisances.data
        rows = data.log.sample[:COMPARED_ROWS]
        first, second = (arm.scores.values[rows] for arm in arms)
        noise = (arms[0].weights[rows] - arms[1].weights[rows]) * outcome.residuals[rows]
        x = data.sample_x[:COMPARED_ROWS]
        scores = [first - second, first, second]
        return cls(rows, x, y=outcome.y[rows], scores=scores, noise=noise)

    def in_labels(self, codes: np.ndarray) -> list[Finding]:
        """A finding, if some label is a range of the outcome or of a score, or if the labels nearly
        follow the noise. A short rule on the columns may do so only where there is no noise."""
        codes = codes[self.rows]
        is_range = any(_is_range(codes, values) for values in (self.y, *self.scores))
        if not (is_range or _is_close(codes, [self.noise])) or _is_plain(codes, self.x):
            return []
        found = [Finding("labels_from_outcome", FROM_OUTCOME)]
        announce(found, stacklevel=3)
        return found

    def in_ranking(self, priority: np.ndarray) -> list[Finding]:
        """A finding, if the quartiles of a ranking seem to be made from the outcome."""
        cuts = np.quantile(priority[self.rows], QUANTILES, method="lower")
        return self.in_labels(np.searchsorted(cuts, priority))


def _is_range(codes: np.ndarray, values: np.ndarray) -> bool:
    """Whether some label holds every row between its own least and greatest value."""
    ordered = np.sort(values)
    for _, rows in groups_of(codes):
        ends = (
            ordered.searchsorted(values[rows].min()),
            ordered.searchsorted(values[rows].max(), "right"),
        )
        if ends[1] - ends[0] == len(rows) and NEAR <= len(rows) <= len(values) - NEAR:
            return True
    return False


def labels_from_predictions(
    by: ColumnLike, codes: np.ndarray, fits: Sequence[PersonalEffects]
) -> list[Finding]:
    """A warning, if `codes` of the logged rows seem to come from what the `fits` predicted."""
    return _warned("labels") if _follows(by, codes, fits) else []


def ranking_from_predictions(
    by: ColumnLike, priority: np.ndarray, fits: Sequence[PersonalEffects]
) -> list[Finding]:
    """A warning, if the logged rows' `priority` seems to come from what the `fits` predicted.

    The ranking is cut into labels on each side of its quartiles, which keeps a tied value apart.
    """
    fits = [fit for fit in fits if fit.has_predicted]
    if _is_linear(priority, fits):
        return []
    cuts = np.quantile(priority, QUANTILES, method="lower")
    codes = np.searchsorted(cuts, priority) + np.searchsorted(cuts, priority, side="right")
    tied = np.bincount(codes)[codes] >= NEAR
    derived = _follows(by, np.where(tied, codes, codes & ~1), fits) or _same_sign(priority, fits)
    return _warned("priorities") if derived else []


def _warned(what: str) -> list[Finding]:
    """The finding. It is also raised as a warning, since a table of subgroups shows no reasons."""
    warnings.warn(WARNING.format(what), stacklevel=4)
    return [Finding("labels_from_outcome", WARNING.format(what))]


def _follows(by: ColumnLike, codes: np.ndarray, fits: Sequence[PersonalEffects]) -> bool:
    """Whether the labels follow a prediction, an end of its interval, or a difference of two.

    A plain rule on the columns may agree with the predictions by chance. It passes if it bears a
    column's name, or if the differences are real.
    """
    if not (fits := [fit for fit in fits if fit.has_predicted]):
        return False
    nuisances = fits[0].nuisances
    x, codes = nuisances.data.sample_x[:COMPARED_ROWS], codes[nuisances.log.sample[:COMPARED_ROWS]]
    answers = [fit.function.predict_with_error(x) for fit in fits]
    values = [answer[:, 0] for answer in answers]
    half_widths = [fit.quantile(0.95) * each[:, 1] for fit, each in zip(fits, answers, strict=True)]
    ends = [v + sign * r for v, r in zip(values, half_widths, strict=True) for sign in (1, -1)]
    values += [first - second for first, second in combinations(values, 2)]
    real = all(fit.column_pvalues.min() < ESTABLISHED for fit in fits)
    if _is_cut(codes, values + ends):
        named = getattr(by, "name", None) in nuisances.log.encoder.owners
        return not ((named or real) and _is_plain(codes, x))
    near = not real and (_is_close(codes, values) or any(_is_mixed(codes, v, x) for v in values))
    return near and not _is_plain(codes, x)


def _is_linear(priority: np.ndarray, fits: Sequence[PersonalEffects]) -> bool:
    """Whether a ranking is a weighted sum of the columns, far more exactly than any prediction."""
    for fit in fits:
        x = fit.nuisances.data.sample_x[:COMPARED_ROWS]
        if x.shape[1] > min(MOST_COLUMNS, len(x) / 2):
            return False
        of_priority, predicted = (
            _unexplained(values - values.mean(), x - x.mean(axis=0)) / (values.var() or np.inf)
            for values in (priority[fit.nuisances.log.sample[: len(x)]], fit.function.predict(x))
        )
        if not of_priority < EXACT * min(predicted, len(x) * EXACT):
            return False
    return True


def _same_sign(priority: np.ndarray, fits: Sequence[PersonalEffects]) -> bool:
    """Whether a ranking turns positive exactly at some value of a prediction, as it still does
    after it is multiplied by what each row is worth."""
    for fit in fits:
        x = fit.nuisances.data.sample_x[:COMPARED_ROWS]
        positive = priority[fit.nuisances.log.sample[: len(x)]] > 0
        values = fit.function.predict(x)
        sides = values[positive], values[~positive]
        if min(map(len, sides)) >= NEAR and max(map(np.min, sides)) > min(map(np.max, sides)):
            return not _is_plain(positive, x)
    return False


def _is_cut(codes: np.ndarray, predictions: Iterable[np.ndarray]) -> bool:
    """Whether some label ends abruptly at a value of some prediction. Cuts, quantiles and signs
    do, whatever they are called, and still do when crossed with other columns."""
    for values in (sign * each for each in predictions for sign in (1, -1)):
        ordered = np.sort(values)
        for _, rows in groups_of(codes):
            of_label = np.sort(values[rows])
            below = np.searchsorted(ordered, of_label[0])
            edge = of_label[:NEAR][-1]
            near, whole = np.searchsorted(ordered, [edge, of_label[-1]], side="right") - below
            count = np.searchsorted(of_label, edge, side="right")
            if count / near >= DENSE * len(of_label) / whole and (
                min(count, NEAR) * np.log1p(below / near) > SURPRISE
                or _splits_cleanly(below, whole, len(of_label))
            ):
                return True
    return False


def _splits_cleanly(below: int, whole: int, members: int) -> bool:
    """Tied predictions hide an edge, but not a label that holds every row of its range."""
    return whole == members and min(below, members) >= NEAR


def _is_close(codes: np.ndarray, predictions: Iterable[np.ndarray]) -> bool:
    """Whether the labels nearly follow some prediction, as after adding a cost that varies."""
    shares = np.bincount(codes) / len(codes)
    for values in predictions:
        means = np.bincount(codes, _ranks(values)) / np.maximum(np.bincount(codes), 1)
        if 12 * shares @ means**2 > CLOSE * (1 - np.sum(shares**3)) > 0:
            return True
    return False


def _is_mixed(codes: np.ndarray, values: np.ndarray, x: np.ndarray) -> bool:
    """Whether the labels follow a prediction mixed with something else: a value from outside the
    context, or one column. The prediction then says all that the other columns say of them."""
    n = len(codes)
    counts = np.bincount(codes)
    ranks = _ranks(values)
    score = (np.bincount(codes, ranks) / np.maximum(counts, 1))[codes]
    shown = n * score.var() / (ranks.var() or np.inf)
    if not chdtrc(np.count_nonzero(counts) - 1, shown) < TRACE:
        return False
    columns = x[:, np.argsort(-np.abs(score @ x))[:OTHER_COLUMNS]]
    curves = [_curve(_ranks(column)) for column in columns.T]
    partner = min(curves, key=lambda curve: _unexplained(score, curve))
    for base in np.ones((n, 1)), partner:
        joint = column_products(base, _curve(ranks))
        unexplained = _unexplained(score, joint)
        more = np.column_stack([columns, columns**2])
        explained = _unexplained(score, base) - unexplained
        added = unexplained - _unexplained(score, np.hstack([joint, more])) - MISFIT * explained
        if (
            chdtrc(joint.shape[1] - base.shape[1], n * explained / (unexplained or np.inf)) < TRACE
            and chdtrc(more.shape[1], n * max(added, 0) / unexplained) > TRACE
            and all(
                unexplained < _unexplained(score, column_products(base, curve)) for curve in curves
            )
        ):
            return True
    return False


def _ranks(values: np.ndarray) -> np.ndarray:
    """The values' ranks, spread evenly from −½ to ½."""
    return np.asarray((rankdata(values) - 0.5) / len(values) - 0.5)


def _curve(ranks: np.ndarray) -> np.ndarray:
    """Features whose sums are the broken lines through `KNOTS` points."""
    return np.maximum(1 - np.abs((ranks[:, None] + 0.5) * (KNOTS - 1) - np.arange(KNOTS)), 0)


def _unexplained(target: np.ndarray, features: np.ndarray) -> float:
    """The squared error that least squares leaves."""
    beta = np.linalg.lstsq(features.T @ features, features.T @ target)[0]
    return float(np.sum((target - features @ beta) ** 2))


def _is_plain(codes: np.ndarray, x: np.ndarray) -> bool:
    """Whether a short rule on the columns gives the labels exactly, as a person's would."""
    leaves = len(np.unique(codes)) + 1
    tree = DecisionTreeClassifier(criterion="entropy", max_leaf_nodes=leaves, random_state=0)
    return bool(tree.fit(x, codes).score(x, codes) == 1)
