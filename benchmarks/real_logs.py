"""`cme evaluate` on two real logs whose answers an experiment gives.

Hillstrom is a randomised e-mail trial. It is run whole, and confounded by dropping rows at a rate
that depends on history and arm; the whole trial's arm means are the truth. On Open Bandit, the
uniform policy's click rate is estimated from the Thompson sampling log; the uniform policy's own
log is the truth. Each truth is a sample mean too, so its own 95% margin is printed with it.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from evaluation.cli import result_of

ARMS = ["Mens E-Mail", "No E-Mail", "Womens E-Mail"]
CUSTOMER = "recency,history,mens,womens,zip_code,newbie,channel"
VISITOR = ["position", *(f"user_feature_{number}" for number in range(4))]
HEADER = "| Log | Policy | Plain average | Estimate | 95% interval | Reliable | Truth |"


def stand_ins(folder: Path, rng: np.random.Generator, n: int = 600) -> None:
    """Small generated files with the real ones' names and columns."""
    trial = pd.DataFrame({name: rng.integers(0, 2, n) for name in ("mens", "womens", "newbie")})
    trial = trial.assign(
        recency=rng.integers(1, 13, n),
        history=rng.lognormal(5, 1, n).round(2),
        zip_code=rng.choice(["Rural", "Urban"], n),
        channel=rng.choice(["Phone", "Web"], n),
        segment=rng.choice(ARMS, n),
    )
    chance = 0.2 + 0.2 * (trial["history"] > 150) + 0.1 * (trial["segment"] != "No E-Mail")
    trial["visit"] = rng.binomial(1, chance)
    trial["spend"] = trial["visit"] * rng.gamma(2, 50, n).round(2)
    files = {"hillstrom/hillstrom": trial}
    for name, chances in (("bts", np.array([0.5, 0.3, 0.2])), ("random", np.full(3, 1 / 3))):
        item = rng.choice(3, n, p=chances)
        log = pd.DataFrame({column: rng.choice(["ca", "fe"], n) for column in VISITOR})
        files[f"obd/{name}_men"] = log.assign(
            position=rng.integers(1, 4, n),
            item_id=item,
            click=rng.binomial(1, 0.2 - 0.05 * item),
            propensity_score=chances[item],
        )
    for name, frame in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        frame.to_csv(folder / f"{name}.csv.gz", index=False)


def confound(trial: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Keep the men's e-mail mostly for low spenders, and no e-mail mostly for high ones.

    A customer's three chances have the same sum whatever their history, so the rows that are kept
    have the trial's population, and its arm means remain the truth.
    """
    slope = trial["segment"].map(dict(zip(ARMS, (-0.8, 0.8, 0.0), strict=True)))
    return trial[rng.random(len(trial)) < 0.5 + slope * (trial["history"].rank(pct=True) - 0.5)]


def print_header(title: str) -> None:
    print(f"\n{title}\n", HEADER, "|---" * (HEADER.count("|") - 1) + "|", sep="\n")


def print_row(log: str, policy: dict, plain: float, outcomes: pd.Series) -> None:
    (low, high), truth = policy["interval"], outcomes.mean()
    print(
        f"| {log} | {policy['name']} | {plain:.4f} | {policy['value']:.4f} | {low:.4f} to "
        f"{high:.4f} | {'yes' if policy['reliable'] else 'no'} | {truth:.4f} ± "
        f"{1.96 * outcomes.sem():.4f} |",
        flush=True,
    )


def evaluate(path: Path, flags: list[str], reports: Path | None, name: str) -> list[dict]:
    report = ["--report", str(reports / f"{name}.html")] if reports else []
    return result_of(["evaluate", str(path), *flags, *report])["policies"]


def hillstrom(data: Path, scratch: Path, reports: Path | None, rng: np.random.Generator) -> None:
    whole, biased = data / "hillstrom/hillstrom.csv.gz", scratch / "hillstrom_confounded.csv"
    trial = pd.read_csv(whole)
    kept = confound(trial, rng)
    kept.to_csv(biased, index=False)
    for name, path, log in (("whole", whole, trial), ("confounded", biased, kept)):
        print_header(f"Hillstrom's trial, {name}")
        for outcome in ("visit", "spend"):
            flags = ["--context", CUSTOMER, "--action", "segment", "--outcome", outcome]
            for policy in evaluate(path, flags, reports, f"hillstrom_{name}_{outcome}"):
                arm = policy["name"].removeprefix("always ")
                plain, truth = (rows[outcome][rows["segment"] == arm] for rows in (log, trial))
                print_row(outcome, policy, plain.mean(), truth)


def open_bandit(data: Path, scratch: Path, reports: Path | None) -> None:
    log, path = pd.read_csv(data / "obd/bts_men.csv.gz"), scratch / "bts_men.csv"
    uniform = pd.read_csv(data / "obd/random_men.csv.gz")
    items = np.unique(uniform["item_id"])
    log.assign(**{f"uniform_{item}": 1 / len(items) for item in items}).to_csv(path, index=False)
    flags = ["--context", ",".join(VISITOR), "--action", "item_id", "--action-type", "discrete"]
    flags += ["--outcome", "click", "--policy-probs", "uniform_"]
    print_header("Open Bandit's clicks")
    for name, more in (("with", ["--propensity", "propensity_score"]), ("without", [])):
        (policy,) = evaluate(path, flags + more, reports, f"open_bandit_{name}")
        print_row(f"{name} propensities", policy, log["click"].mean(), uniform["click"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder that holds hillstrom/ and obd/")
    parser.add_argument("--quick", action="store_true", help="use small generated stand-ins")
    parser.add_argument("--reports", type=Path, help="a folder for each run's report")
    parser.add_argument("--seed", type=int, default=0, help="picks the rows that are dropped")
    arguments = parser.parse_args()
    if not arguments.quick and arguments.data is None:
        parser.error("pass --data DIR, or --quick")
    if arguments.reports:
        arguments.reports.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(arguments.seed)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        data = scratch if arguments.quick else arguments.data
        if arguments.quick:
            stand_ins(scratch, rng)
            print("Generated stand-ins: these figures say nothing about the real logs.\n")
        hillstrom(data, scratch, arguments.reports, rng)
        open_bandit(data, scratch, arguments.reports)


if __name__ == "__main__":
    main()
