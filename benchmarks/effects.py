"""Effects against their references, the test's level and power, and the sensitivity bound."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np
import pandas as pd
from _common import USUAL, record, run_parts, seeds, show, summarise
from scipy.special import expit

from cme import Estimate, TreatmentEffect, mmd_test
from evaluation.simulated.effects import EFFECTS, confounded_trial, kidney_stones


def tests(options: argparse.Namespace) -> None:
    rows = []
    for effect in EFFECTS:
        for seed in seeds(options, 200 if effect == "none" else 40):
            log = confounded_trial(600, effect, seed)
            fitted = TreatmentEffect(random_state=seed).fit(log.X, log.y, log.action)
            row = {
                "TreatmentEffect.test": fitted.test().pvalue,
                "adjusted means": fitted.effect_.pvalue,
            }
            if seed < options.first_seed + 100:
                arms = log.y[log.action == 1], log.y[log.action == 0]
                row["plain permutation MMD"] = mmd_test(
                    *arms, seed, n_permutations=199, rank=50
                ).pvalue
            rows.append({"effect": effect} | {name: float(p <= 0.05) for name, p in row.items()})
    runs = pd.DataFrame(rows).groupby("effect", sort=False)
    show("Rejections at 0.05, n = 600, under confounding", runs.mean().assign(runs=runs.size()))


def simulated_outcomes(options: argparse.Namespace) -> None:
    if not options.data:
        return
    rows, ihdp = [], dict(np.load(options.data / "ihdp" / "ihdp_100.npz"))
    for index, seed in enumerate(seeds(options, 100)):
        fitted = TreatmentEffect(random_state=seed).fit(
            ihdp["x"], ihdp["y_factual"][index], ihdp["treatment"][index]
        )
        rows.append(
            record(fitted.effect_, np.mean(ihdp["mu1"][index] - ihdp["mu0"][index]), data="IHDP")
        )
    X = pd.read_csv(options.data / "acic2016" / "x.csv.gz")
    for path in sorted((options.data / "acic2016").glob("zymu_*")):
        table = pd.read_csv(path)
        fitted = TreatmentEffect(random_state=options.first_seed)
        fitted.fit(X, table.y1.where(table.z == 1, table.y0), table.z)
        rows.append(record(fitted.effect_, np.mean(table.mu1 - table.mu0), data="ACIC 2016"))
    runs = pd.DataFrame(rows)
    table = runs.groupby("data", sort=False).apply(summarise)[["runs", *USUAL]]
    show("The average effect", table.assign(MAE=runs.error.abs().groupby(runs.data).mean()))


def _line(data: str, reference: str, estimate: Estimate) -> dict[str, Any]:
    (low, high), reliable = estimate.interval(), estimate.diagnostics.reliable
    return {
        "data": data,
        "reference": reference,
        "estimate": estimate.value,
        "lower": low,
        "upper": high,
        "reliable": reliable,
    }


def studies(options: argparse.Namespace) -> None:
    seed, stones = options.first_seed, kidney_stones()
    fitted = TreatmentEffect(random_state=seed).fit(stones[["stone"]], stones.cured, stones.surgery)
    rows = [_line("kidney stones", "0.054", fitted.effect_)]
    if options.data:
        trial = pd.read_csv(options.data / "lalonde" / "nsw_dw.csv").query("treat == 1")
        for name in ("cps_controls.csv.gz", "psid_controls.csv"):
            table = pd.concat(
                [trial, pd.read_csv(options.data / "lalonde" / name)], ignore_index=True
            )
            X = table.drop(columns=["data_id", "treat", "re78"])
            fitted = TreatmentEffect("att", random_state=seed).fit(X, table.re78, table.treat)
            rows.append(_line(f"LaLonde, {name.split('_')[0].upper()}", "1,794", fitted.effect_))
        table = pd.read_csv(options.data / "sipp401k" / "sipp1991.csv.gz")
        X = table[["age", "inc", "educ", "fsize", "marr", "twoearn", "db", "pira", "hown"]]
        fitted = TreatmentEffect(random_state=seed).fit(X, table.net_tfa, table.e401)
        rows.append(_line("401(k)", "7,500 to 9,300", fitted.effect_))
        quantiles = fitted.quantile_effects([0.25, 0.5, 0.75])[["effect", "lower", "upper"]]
        show("401(k) quantile effects", quantiles.assign(DoubleML=[1000.0, 4600.0, 12400.0]))
    show("Studies", pd.DataFrame(rows))


def sensitivity(options: argparse.Namespace) -> None:
    """The withheld column's strengths are measured by a fit that sees it."""
    rows = []
    for seed in seeds(options, 30):
        rng = np.random.default_rng(seed)
        X = rng.standard_normal((300 if options.quick else 3000, 4))
        treated = rng.random(len(X)) < expit(0.7 * X[:, 0] + 0.7 * X[:, 1])
        y = treated + np.sin(X[:, 0]) + X[:, 1] + 0.5 * X[:, 2] + rng.standard_normal(len(X))
        long, short = (
            TreatmentEffect(random_state=seed).fit(columns, y, treated).effect_
            for columns in (X, np.delete(X, 1, axis=1))
        )
        plain, full = short.sensitivity(benchmark=False), long.sensitivity(benchmark=False)
        ratio = np.mean(short.weights**2) / np.mean(long.weights**2)
        strengths = 1 - (full.scale / plain.scale) ** 2 * ratio, max(1 - ratio, 0)
        low, high = plain.bounds(*strengths)
        row = {"bias": short.value - 1, "bound on the bias": plain.bias(*strengths)}
        rows.append(
            row | {"interval holds": record(short, 1)["covers"], "bounds hold": low <= 1 <= high}
        )
    show("A confounder withheld", pd.DataFrame(rows).mean().to_frame().T)


if __name__ == "__main__":
    parts = {"tests": tests, "ihdp-acic": simulated_outcomes, "studies": studies}
    run_parts(__doc__, parts | {"sensitivity": sensitivity})
