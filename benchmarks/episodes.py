"""Returns over whole episodes: error, coverage, learning, and cost. Sepsis and lmtp need --data."""

from __future__ import annotations

import argparse
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from _common import geometric_mean, parser, record, rmse, seeds, show, summarise

from cme import SequentialEvaluator, SequentialLearner
from evaluation.episode_baselines import EpisodeBaselines
from evaluation.simulated.churn import ChurnWorld
from evaluation.simulated.control import Boat, IntensiveCare, TorquePendulum
from evaluation.simulated.episodes import EpisodicWorld, Rule, SimulatedEpisodes
from evaluation.simulated.sepsis import Patients, sepsis, ward
from evaluation.simulated.visits import Visits

DISTRIBUTION_SEEDS = 3
TRUTH_EPISODES, JUDGING_EPISODES = 50_000, 1_000


@dataclass(frozen=True)
class Case:
    """`bare` is the world without its irrelevant columns, which is quicker to roll out."""

    name: str
    world: EpisodicWorld
    bare: EpisodicWorld
    episodes: int


def cases(options: argparse.Namespace) -> Iterator[Case]:
    if options.quick:
        yield Case("ward", ward(horizon=3), ward(horizon=3), 100)
        return
    if options.data and "sepsis" in options.worlds:
        yield Case("sepsis", world := sepsis(options.data), world, 2_000)
    if "control" in options.worlds:
        yield Case("pendulum", TorquePendulum(), TorquePendulum(0), 1_000)
        yield Case("boat", Boat(), Boat(0), 1_000)
        yield Case("intensive care", IntensiveCare(), IntensiveCare(0), 2_000)


def targets(world: EpisodicWorld) -> dict[str, Rule]:
    """From near the logger to far from it."""
    return {
        "near": world.toward_best(0.3),
        "midway": world.toward_best(0.7),
        "best": world.best,
        "uniform": world.noisy_best(1.0),
        "constant": lambda X: np.full(len(X), world.n_actions // 2),
    }


def truth(world: EpisodicWorld, policy: Rule | None) -> float:
    exact = isinstance(world, Patients)
    return world.value(policy) if exact else world.returns(policy, TRUTH_EPISODES).mean()


def fitted(world: EpisodicWorld, log: SimulatedEpisodes, seed: int) -> SequentialEvaluator:
    return SequentialEvaluator(world.horizon, random_state=seed).fit(log.X, log.y, **log.roles())


def returns(options: argparse.Namespace) -> None:
    rows = []
    for case in cases(options):
        world = case.world
        truths = {name: truth(case.bare, rule) for name, rule in targets(case.bare).items()}
        for seed in seeds(options, 30):
            log = world.draw(case.episodes, seed)
            chances = {n: world.probabilities(p, log.state) for n, p in targets(world).items()}
            rivals = EpisodeBaselines(log.X, log.y, **log.roles(), horizon=world.horizon)
            for name, estimate in fitted(world, log, seed).evaluate_many(chances).items():
                sampling = partial(rivals.importance_sampling, chances[name], log.propensity)
                values = {"PDIS": sampling(weighted=False), "WPDIS": sampling()}
                if options.fitted_q or (options.quick and name == "best"):
                    values["FQE"] = rivals.fitted_q(chances[name], seed)
                errors = {method: value - truths[name] for method, value in values.items()}
                rows.append(record(estimate, truths[name], world=case.name, policy=name, **errors))
    runs = pd.DataFrame(rows)
    table = runs.groupby(["world", "policy"], sort=False)[list(runs)].apply(_errors)
    show("Returns", table)
    pooled = table.groupby("world", sort=False)[["coverage", "reliable"]].mean()
    ratios = (table.RMSE / table.WPDIS).groupby("world").agg(geometric_mean)
    pooled.insert(0, "RMSE over WPDIS", ratios)
    show("Returns of the five policies", pooled)
    constant = table.xs("constant", level="policy")
    show("Returns of the constant policy", constant.drop(columns="PDIS"))


def _errors(runs: pd.DataFrame) -> pd.Series:
    own = summarise(runs)[["RMSE", "bias", "coverage", "reliable"]]
    rivals = {name: rmse(runs[name]) for name in ("PDIS", "WPDIS", "FQE") if name in runs}
    return pd.Series({**own, **rivals})


def learning(options: argparse.Namespace) -> None:
    rows = []
    for case in cases(options):
        world, exact = case.world, isinstance(case.world, Patients)

        def value(policy: Rule | None, world: EpisodicWorld = world, exact: bool = exact) -> float:
            return world.value(policy) if exact else world.returns(policy, JUDGING_EPISODES).mean()

        logger, best = value(None), value(world.best)
        for seed in seeds(options, 5):
            log = world.draw(case.episodes, seed)
            learner = SequentialLearner(world.horizon, random_state=seed)
            gain = value(learner.fit(log.X, log.y, **log.roles()).predict) - logger
            clone = EpisodeBaselines(log.X, log.y, **log.roles()).cloning(seed)
            cloned = value(lambda X, clone=clone: clone.predict(X.to_numpy())) - logger
            shares = {"closed": gain, "claimed": learner.gain_.value, "cloned": cloned}
            row = {name: share / (best - logger) for name, share in shares.items()}
            rows.append(row | {"world": case.name, "over": learner.gain_.interval()[0] > gain})
    table = pd.DataFrame(rows).groupby("world", sort=False)
    columns = {"learner": ("closed", "mean"), "its worst run": ("closed", "min")}
    columns |= {"by gain_": ("claimed", "mean"), "gain_ too high": ("over", "mean")}
    show("The share of the gap closed", table.agg(**columns, cloning=("cloned", "mean")))


def distributions(options: argparse.Namespace) -> None:
    rows = []
    for case in cases(options):
        names = ["near"] if options.quick else ["near", "best"]
        count = 200 if options.quick else 20_000
        true = {n: np.sort(case.bare.returns(targets(case.bare)[n], count)) for n in names}
        for seed in seeds(options, DISTRIBUTION_SEEDS):
            evaluator = fitted(case.world, case.world.draw(case.episodes, seed), seed)
            for name in names:
                found = evaluator.evaluate(targets(case.world)[name]).distribution
                grid, lower, upper = found.band()
                cdf = np.searchsorted(true[name], grid, side="right") / count
                row = {"largest error of the CDF": np.abs(found.cdf(grid) - cdf).max()}
                row["band holds"] = np.all((lower <= cdf) & (cdf <= upper))
                rows.append({"world": case.name, "policy": name} | row)
    table = pd.DataFrame(rows).groupby(["world", "policy"], sort=False).mean()
    show("The return's distribution", table)


def hidden(options: argparse.Namespace) -> None:
    """The logger sees diabetes, and the log does not."""
    real = options.data and not options.quick
    world = sepsis(options.data, hidden=True) if real else ward(hidden=True, horizon=3)
    rules, rows = {name: targets(world)[name] for name in ("near", "best", "uniform")}, []
    for seed in seeds(options, 5):
        with warnings.catch_warnings(action="ignore"):
            evaluator = fitted(world, world.draw(100 if options.quick else 5_000, seed), seed)
        for name, estimate in evaluator.evaluate_many(rules).items():
            rows.append(
                record(estimate, world.value(rules[name]), policy=name, memory=evaluator.memory_)
            )
    table = pd.DataFrame(rows).groupby("policy", sort=False).mean()
    show("With diabetes hidden", table)


def lasting(options: argparse.Namespace) -> None:
    """Always giving the coupon, where a hidden trait moves the offers and the spend."""
    rows = []
    for trait in ["binary"] if options.quick else ["binary", "graded", "none"]:
        world = ChurnWorld(trait)
        value = world.returns(lambda X: np.ones(len(X), int), 200 if options.quick else 20_000)
        for seed in seeds(options, 10):
            with warnings.catch_warnings(action="ignore"):
                evaluator = fitted(world, world.draw(30 if options.quick else 1_500, seed), seed)
            rows.append(record(evaluator.evaluate(1), value.mean(), trait=trait))
    table = pd.DataFrame(rows).groupby("trait", sort=False).apply(summarise)
    show("A hidden trait that lasts", table[["runs", "bias", "reliable"]])


def _fitted_to_visits(log: pd.DataFrame, seed: int) -> SequentialEvaluator:
    roles = {"episode": log.patient, "step": log.visit, "terminal": log["last"]}
    with warnings.catch_warnings(action="ignore"):  # the estimates carry them
        evaluator = SequentialEvaluator(random_state=seed)
        return evaluator.fit(log[["marker", "age"]], log.outcome, log.treated, **roles)


def _weighted_contrast(log: pd.DataFrame) -> float:
    """The always treated less the never treated, each over their true chance of being so."""
    share = log.groupby("patient").treated.transform("mean")
    always, never = (log[log["last"] & (share == level)] for level in (1, 0))
    means = [np.average(arm.outcome, weights=1 / arm.chance) for arm in (always, never)]
    return float(means[0] - means[1])


def histories(options: argparse.Namespace) -> None:
    """Always against never treating, where the context is not the whole state."""
    worlds = {
        "the total dose harms, 4 visits": Visits(4, dropout=0.06),
        "the total dose harms, 6 visits": Visits(6, dropout=0.06),
        "a hidden trait, 4 visits": Visits(4, harm=0, trait=1, dropout=0.06),
        "a hidden trait, 6 visits": Visits(6, harm=0, trait=1, dropout=0.06),
        "a hidden trait, 8 visits": Visits(8, harm=0, trait=1, dropout=0.06),
    }
    rows = []
    for name, world in list(worlds.items())[: 1 if options.quick else None]:
        truth = world.effect()
        for seed in seeds(options, 30):
            log = world.draw(300 if options.quick else 4_000, seed)
            found = _fitted_to_visits(log, seed).compare(1, 0)
            rows.append(record(found, truth, world=name, weighted=_weighted_contrast(log) - truth))
    runs = pd.concat([pd.DataFrame(rows), pd.DataFrame(rows).assign(world="all")])
    by_world = runs.groupby("world", sort=False)
    table = by_world.apply(summarise)[["RMSE", "reliable", "coverage if reliable"]]
    show("Visits", table.assign(**{"over weighting": table.RMSE / by_world.weighted.agg(rmse)}))


def _long(wide: pd.DataFrame, state: str, dose: str, n_visits: int) -> pd.DataFrame:
    """A row a visit, from lmtp's row a patient. Those who left have no rows after their last."""
    visits = [
        pd.DataFrame({"visit": k, "state": wide[f"{state}{k}"], "dose": wide[f"{dose}{k}"]})
        for k in range(1, n_visits + 1)
    ]
    outcomes = [0.0] * (n_visits - 1) + [wide.Y]
    table = pd.concat(visit.assign(y=y) for visit, y in zip(visits, outcomes, strict=True))
    return table.dropna().reset_index(names="patient")


def lmtp(options: argparse.Namespace) -> None:
    """The two simulated studies that come with R's lmtp."""
    if options.data is None:
        return
    censored = _long(pd.read_csv(next(options.data.rglob("sim_cens.csv*"))), "L", "A", 2)
    whole = _long(pd.read_csv(next(options.data.rglob("sim_t4.csv*"))), "L_", "A_", 4)
    questions = {
        "sim_cens, as logged": (censored, None),
        "sim_cens, each dose raised by 0.5": (censored, censored.dose + 0.5),
        "sim_t4, each dose over 1 lowered by 1": (whole, whole.dose - (whole.dose > 1)),
    }
    rows = []
    for name, (log, doses) in questions.items():
        evaluator = SequentialEvaluator(random_state=0, action_type="continuous")
        is_last = log.visit == log.visit.max()
        evaluator.fit(log[["state"]], log.y, log.dose, log.patient, log.visit, terminal=is_last)
        found = evaluator.logged() if doses is None else evaluator.evaluate(doses.to_numpy())
        rows.append((name, found.value, *found.interval(), found.reliable))
    show(
        "The studies of lmtp",
        pd.DataFrame(rows, columns=["study", "mean", "lower", "upper", "reliable"]),
    )


def growth(options: argparse.Namespace) -> None:
    """How the time grows with the patients, and with the length of the episodes."""
    seconds = {}
    for n in [100] if options.quick else [10_000, 100_000]:
        visits, started = Visits(dropout=0.06).draw(n, 0), time.process_time()
        _fitted_to_visits(visits, 0).compare(1, 0)
        seconds[f"two policies, {n:,} patients at 6 visits"] = time.process_time() - started
    for length in [] if options.quick else [100, 1_000]:
        log, started = Boat(horizon=length).draw(20, 0), time.process_time()
        SequentialLearner(random_state=0).fit(log.X, log.y, **log.roles())
        seconds[f"the learner, 20 boats of {length:,} steps"] = time.process_time() - started
    show("Growth", pd.Series(seconds, name="CPU seconds").rename_axis("job").to_frame())


def _cost(work: Callable[[], object]) -> dict[str, float]:
    tracemalloc.start()
    started = time.process_time()
    work()
    spent, peak = time.process_time() - started, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"CPU seconds": spent, "peak MiB": peak / 2**20}


def cost(options: argparse.Namespace) -> None:
    boat, care = Boat(), IntensiveCare()
    logs = {"boat": boat.draw(20 if options.quick else 5_000, 0)}
    if not options.quick:
        short, long = logs["boat"], Boat(horizon=5_000).draw(1, 1)
        table = pd.concat([short.frame(), long.frame().assign(episode=-1)], ignore_index=True)
        roles = {role: table[role].to_numpy() for role in short.roles()}
        joined = replace(short, X=table[short.X.columns], y=table.reward.to_numpy(), **roles)
        logs |= {
            "boat, and one episode of 5,000 steps": joined,
            "intensive care": care.draw(7_100, 0),
        }
        logs["boat, ten times the episodes"] = boat.draw(50_000, 0)
    rows = []
    for name, log in logs.items():
        world = care if name == "intensive care" else boat
        policy = world.toward_best(0.3)(log.X)
        spent = _cost(lambda world=world, log=log, p=policy: fitted(world, log, 0).evaluate(p))
        rows.append({"log": name, "rows": f"{len(log.y):,}"} | spent)
    show("A fit and one policy", pd.DataFrame(rows))


if __name__ == "__main__":
    every = returns, learning, distributions, hidden, lasting, histories, lmtp, cost, growth
    parts = {part.__name__: part for part in every}
    arguments, families = parser(__doc__, parts), ["sepsis", "control"]
    arguments.add_argument("--worlds", nargs="+", choices=families, default=families)
    arguments.add_argument("--fitted-q", action="store_true", help="add that slow baseline")
    chosen = arguments.parse_args()
    for name in chosen.only or parts:
        parts[name](chosen)
