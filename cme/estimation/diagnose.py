"""Step 8 of the method: every check on one answer, gathered into its diagnostics."""

from __future__ import annotations

from dataclasses import replace

from cme.checks import balance, doses, items, levels, missing, overlap, size, sources
from cme.checks.propensities import wrong_propensities
from cme.estimation.over_time import fixed_by_period, period_notes, unrecorded_periods
from cme.inference.scores import effective_size
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.question import Question
from cme.nuisance.weights import Weighting
from cme.results.diagnostics import NOT_CHECKED, Diagnostics


def diagnose(nuisances: Nuisances, question: Question, weighting: Weighting) -> Diagnostics:
    """Whether the log supports the question, and whether the weights can be trusted to answer it.

    The checks that need the scores wait for `analysis.estimate`, since they judge a difference by
    itself, and not by its two sides.
    """
    log = nuisances.log
    outcome = nuisances.outcome
    weights = weighting.weights
    effective_rows = effective_size(weights)
    design_effect = nuisances.support.clustering
    table = balance.balance_table(outcome.data, weighting)
    gaps = [
        *overlap.gaps(nuisances, question, weighting),
        *missing.unrecorded(nuisances, question, weighting),
        *unrecorded_periods(nuisances, question),
        *sources.gaps(nuisances, weighting),
        *levels.gaps(nuisances, question),
    ]
    findings = [
        *(finding for gap in gaps for finding in gap.findings()),
        *doses.far_outside(nuisances, question, weighting),
        *fixed_by_period(nuisances, question),
        *size.few_rows(weights),
        *items.own_effects(outcome, question, weights),
        *balance.unbalanced(table, effective_rows=effective_rows / design_effect),
        *size.few_events(outcome.y, weights, outcome.seen),
        *size.few_groups(log.groups, weights),
    ]
    if question.given and question.on_log is not None and nuisances.space.n_cells > 1:
        ratios = weighting.share * log.weights / log.propensity
        if log.allowed is not None:  # only the rows to which the target's actions were open
            is_open = log.allowed[:, question.sampled()[0].cells].any(axis=1)
            ratios = ratios[is_open] / log.weights[is_open].mean()
        findings += wrong_propensities(ratios, design_effect, is_adaptive=log.periods is not None)
    diagnostics = Diagnostics.of(
        findings,
        effective_sample_size=effective_rows,
        unsupported_share=float(max(gap.share for gap in gaps)),
        imbalance=balance.imbalance(table),
        balance=table,
        notes=tuple(period_notes(nuisances, question)),
    )
    return with_log_remarks(diagnostics, nuisances)


def with_log_remarks(diagnostics: Diagnostics, nuisances: Nuisances) -> Diagnostics:
    """Adds what is true of every answer from this log: its findings, notes on missing outcomes and
    on numeric codes, and the assumption that the answer rests on."""
    log = nuisances.log
    outcome = nuisances.outcome
    notes = []
    if not outcome.seen.all():
        notes.append(
            f"The outcome is missing in {1 - outcome.seen.mean():.1%} of the rows. They are taken "
            "to be like the others with the same context and action, which is not checked."
        )
    notes += [
        f"The values of {name!r} act as codes, so each of its {len(part.levels):,} is adjusted for "
        "as a level of its own."
        for name, part in outcome.codes.items()
    ]
    if log.randomized:
        assumption = "The actions are taken to have been assigned at random."
    elif log.sources and log.sources.randomized.any():
        assumption = "The experiment's actions are taken to have been assigned at random."
    elif not log.encoder.columns and log.propensity is None:
        assumption = "With no context, this holds only if the actions were assigned at random."
    else:
        assumption = NOT_CHECKED
    diagnostics = diagnostics.with_findings(log.findings).with_notes(*notes)
    return replace(diagnostics, assumption=assumption)
