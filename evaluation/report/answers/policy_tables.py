"""The tables in the answer of `cme evaluate`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd

from cme import Estimate
from evaluation.report.blocks import Table
from evaluation.report.parts import shares
from evaluation.report.text import headline, wording
from evaluation.report.text.units import Unit
from evaluation.report.text.wording import THE_LOG

if TYPE_CHECKING:
    from evaluation.report.answers.policies import PolicyFindings


def policy_tables(findings: PolicyFindings) -> list[Table]:
    """All of them, in order. The comparison with doing nothing comes first."""
    leader = findings.order[0]
    return [
        *_nothing_table(findings),
        _value_table(findings),
        *(findings.ratios.tables("Policy", findings.against) if findings.ratios else []),
        _action_table(findings),
        *_source_table(f"“{leader}”", findings.estimates[leader], findings.scale.mean),
    ]


def _value_table(findings: PolicyFindings) -> Table:
    """Each policy's mean and its change, and under them the baseline and the log."""
    rows = [
        [
            name,
            wording.number(findings.estimates[name], unit=findings.scale.mean),
            wording.plus_minus(gain.estimate, gain.interval, unit=findings.scale.change),
            headline.lift_cell(gain),
            headline.total_cell(gain, findings.log.population()),
            gain.verdict,
            wording.effective_rows(findings.estimates[name]),
        ]
        for name, gain in findings.shown.items()
    ]
    references = (
        {f"{findings.baseline.name} (baseline)": findings.reference} if findings.baseline else {}
    )
    for name, value in (references | {THE_LOG: findings.logged}).items():
        mean = wording.number(value, unit=findings.scale.mean)
        rows.append([name, mean, *[""] * 4, wording.effective_rows(value)])
    population = findings.log.population()
    has_totals = any(headline.total_cell(gain, population) for gain in findings.shown.values())
    of_totals = f"Total adds that up over {population.name}. " if has_totals else ""
    heading = f"Against {findings.against}" if findings.over_nothing else "Policy"
    return wording.table(
        [heading, "Mean", "Change", "Lift", "Total", "Verdict", "Eff. rows"],
        rows,
        f"The {findings.measure}, and its change against {findings.against}. {of_totals}"
        f"{wording.intervals(len(findings.gains), 'changes')} "
        f"{wording.direction(findings.logged.greater_is_better)} {wording.EFFECTIVE_ROWS}",
        wording.doubtful(gain.estimate for gain in findings.shown.values()),
    )


def _nothing_table(findings: PolicyFindings) -> list[Table]:
    """Each policy against doing nothing."""
    changes = {
        name: findings.over_nothing[name]
        for name in findings.shown
        if name in findings.over_nothing
    }
    if not (findings.nothing and changes):
        return []
    rows = [
        [
            name,
            wording.plus_minus(change.estimate, change.interval, unit=findings.scale.change),
            headline.lift_cell(change),
            headline.total_cell(change, findings.log.population()),
            change.verdict,
        ]
        for name, change in changes.items()
    ]
    header = ["Against doing nothing", "Change", "Lift", "Total", "Verdict"]
    caption = (
        f"Doing nothing is taken to be “{findings.nothing.name}”. "
        f"{wording.intervals(len(rows), 'changes')}"
    )
    doubtful = wording.doubtful(change.estimate for change in changes.values())
    return [wording.table(header, rows, caption, doubtful)]


def _action_table(findings: PolicyFindings) -> Table:
    """What each policy does. One that gives everyone the same says so in its name."""
    varied = {
        name: policy
        for name, policy in findings.every_policy.items()
        if isinstance(policy, pd.Series | pd.DataFrame)
    }
    if findings.shares is None:
        return shares.dose_table(findings.log, varied)
    return shares.share_table(findings.shares.loc[list(varied)], findings.log.action_name)


def _source_table(name: str, estimate: Estimate, unit: Unit) -> list[Table]:
    """A table of what each source of --source says about an estimate. One source has none."""
    sources = estimate.diagnostics.sources
    if sources is None:
        return []
    rows = [
        [
            f"{row.Index}{' (randomised)' if row.randomized else ''}",
            f"{row.rows:,}",
            f"{row.weight:.0%}",
            f"{row.effective_sample_size:,.0f}",
            unit.rounded(row.value, row.stderr) if row.weight else "none",
            unit.rounded(row.stderr, row.stderr) if row.weight else "",
        ]
        for row in sources.itertuples()
    ]
    header = ["Source", "Rows", "Weight", "Effective rows", "Its answer", "Standard error"]
    return [Table(header, rows, f"What each source says about {name}.")]
