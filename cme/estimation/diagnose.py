"""Whether the log can support an estimate, in plain words."""

from __future__ import annotations

import numpy as np
import pandas as pd

from cme.actions.targets import bound
from cme.estimation.model import OutcomeModel
from cme.estimation.request import Request
from cme.estimation.weights import Weighting
from cme.results.diagnostics import Diagnostics

MIN_EFFECTIVE_ROWS = 25
MIN_EVENTS = 5
MIN_GROUPS = 10
MAX_IMBALANCE = 0.25
MAX_UNSUPPORTED = 0.02


def effective_size(weights: np.ndarray) -> float:
    return float(weights.sum() ** 2 / (weights @ weights or 1.0))


def _count(number: float, noun: str) -> str:
    return f"{number:.0f} {noun}{'s' * (round(number) != 1)}"


def diagnose(model: OutcomeModel, request: Request, weighting: Weighting) -> Diagnostics:
    weights = weighting.weights
    size, balance = effective_size(weights), _balance(model, weighting)
    unsupported, problems = _support_problems(model, request, weighting, size)
    if size < MIN_EFFECTIVE_ROWS:
        problems.append(
            f"The answer rests on the equivalent of {_count(size, 'row')}, because the log seldom "
            "does what is asked about. Log more of these actions, or ask about something nearer "
            "the log."
        )
    imbalance = float(balance["after"].abs().max()) if len(balance) else 0.0
    if imbalance > max(MAX_IMBALANCE, 3 / max(size, 1) ** 0.5):
        problems.append(
            f"After weighting, {balance['after'].abs().idxmax()!r} still differs from the target "
            f"population by {imbalance:.2f} standard deviations. Log these actions more widely, or "
            "restrict the question to where the log has them."
        )
    problems += sample_problems(model, weights)
    if request.plain_tilt is not None and request.on_log is not None and model.space.n_cells > 1:
        problems += _propensity_problems(weighting.share / model.log.propensity)
    notes = model.log.notes
    return Diagnostics(not problems, (*problems, *notes), size, unsupported, imbalance, balance)


def _propensity_problems(ratios: np.ndarray) -> list[str]:
    """True propensities make π(a|x) / p average 1."""
    mean = float(ratios.mean())
    if (
        0.6 < mean < 1.3
        or abs(1 - 1 / (mean or 1e-9)) < 3 * np.std(ratios / (mean or 1)) / len(ratios) ** 0.5
    ):
        return []
    return [
        f"The inverse propensities average {mean:.2g} where they should average 1. Either the "
        "logger never takes these actions in some contexts, or the propensities are wrong: each "
        "must be the probability of the action that its row got, so 1 − e(x) for a control."
    ]


def sample_problems(model: OutcomeModel, weights: np.ndarray) -> list[str]:
    """Too few events or groups for the spread of the residuals to measure the error."""
    problems, log = [], model.log
    values, counts = np.unique(model.y[log.sample], return_counts=True)
    if counts.max() > 0.8 * len(log.sample):
        usual = values[counts.argmax()]
        events = np.abs(weights[model.y != usual])
        # With many rows behind the estimate, no events at all is an answer too; but only if the
        # rest of the log shows that the outcome can vary.
        expected = effective_size(weights) * np.mean(model.y != usual)
        if max(effective_size(events), expected) < MIN_EVENTS:
            problems.append(
                f"The outcome is nearly always {usual:g}: the rows behind this estimate hold the "
                f"equivalent of {effective_size(events):.0f} other values, too few for the "
                "interval to be trusted. Log more rows, or use a more frequent outcome."
            )
    if log.groups is not None:
        size = effective_size(np.bincount(log.groups, np.abs(weights)))
        if size < MIN_GROUPS:
            problems.append(
                f"The answer rests on the equivalent of {_count(size, 'group')}, too few to "
                "measure its error. Log more groups."
            )
    return problems


def _balance(model: OutcomeModel, weighting: Weighting) -> pd.DataFrame:
    """Standardised differences from the target population, before and after weighting."""
    labels = model.log.encoder.labels
    n_context, (target, before, after) = model.sample_x.shape[1], weighting.means.T
    width = len(target) - n_context
    names = [
        *(labels or [""]),
        *(f"action {j + 1}" if width > 1 else "action" for j in range(width)),
    ]
    # A rare level is measured as one of 5% would be: a few rows of it cannot move the answer.
    spread = np.maximum(np.append(model.sample_x.std(axis=0), np.ones(width)), 0.3)
    frame = pd.DataFrame({"before": (before - target) / spread, "after": (after - target) / spread})
    return frame.set_axis(names).iloc[0 if labels else 1 :]


def _support_problems(
    model: OutcomeModel, request: Request, weighting: Weighting, size: float
) -> tuple[float, list[str]]:
    support, population, log = model.support, request.population, model.log
    rows, frame = population.sample[: support.size], population.sample_frame.iloc[: support.size]
    x = model.reader.encode(frame)
    expected = support.expected if population.is_log else support.expect(x)
    share = weighting.share * (request.tilt > 0)
    counts = (share * share.sum() / (share @ share or 1.0))[support.rows]
    target = bound(request.target[rows], frame)
    focus = population.focus[rows]
    mass = target.probabilities * (focus / (focus.sum() or 1.0))[:, None]
    # A thin tail matters once it could move the answer as far as the noise does, and is larger than
    # what a few rows leave by chance.
    matched = max(float(counts.sum()), 1.0)
    limit = max(MAX_UNSUPPORTED, min(0.16, 2.7 / max(size, 1) ** 0.5), min(12 / matched, 0.5))
    judged = support.size == log.n_rows or matched > 100
    tail = support.below_log(expected, target, mass, counts) if judged else 0.0
    hole, column = support.in_holes(x, target, mass)
    if hole > MAX_UNSUPPORTED:
        tail, limit = max(tail, hole), 0.0
    else:
        column = support.leading_column()
    cause = "" if column is None else f" The logged action depends most on column {column!r}."
    if support.determined and column is not None:
        cause += " The logger is close to deterministic: the context all but fixes the action."
    rare = np.bincount(model.space.cells(log.action), share > 0, model.space.n_cells) < 5
    findings = [
        (tail, limit, "fall where the log has almost no example of that action", cause),
        (
            weighting.outside,
            MAX_UNSUPPORTED,
            "use a dose outside the logged range, or an item never shown",
            "",
        ),
        (
            weighting.cell_mass[rare].sum(),
            MAX_UNSUPPORTED,
            "use an action that has under 5 matching rows",
            "",
        ),
    ]
    if not population.is_log:
        novel = log.encoder.novel(frame)
        worst = max(novel, key=lambda name: novel[name].sum(), default=None)
        if worst is not None:
            what = f"are for rows with a value of {worst!r} that the log never shows"
            findings.append((novel[worst].mean(), MAX_UNSUPPORTED, what, ""))
        chance = max(0.05, 12 / support.size, 3 / len(x))
        findings.append((support.unseen(x), chance, "are for rows unlike any in the log", ""))
    problems = [
        f"{found:.0%} of the decisions asked about {what}, so that part is a guess.{why} "
        "Keep to what the log has tried, or log with more exploration."
        for found, most, what, why in findings
        if found > most
    ]
    return float(max(found for found, *_ in findings)), problems
