"""Do the embedding's scores rank policies as the truth does, and does the MMD check work?"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from _sequences import Run, each, options, print_table
from scipy.stats import spearmanr

from drl import DeconfoundingModel
from evaluation.sequences import RolloutScorer, check_rollouts

HORIZON = 5


@dataclass
class Mixed:
    """Follows an agent's sign, with a strong torque a given share of the time."""

    agent: Any
    share: float
    rng: np.random.Generator

    def predict(self, observations: np.ndarray, state: Any = None) -> tuple[np.ndarray, Any]:
        """The torques, and the agent's memory."""
        torques, state = self.agent.predict(observations, state)
        sizes = np.where(self.rng.random(len(torques)) < self.share, 1.6, 0.4)
        return np.copysign(sizes, torques), state


@dataclass
class Pump:
    """Pushes along the swing (a positive torque), or against it."""

    torque: float

    def predict(self, observations: np.ndarray, state: Any = None) -> tuple[np.ndarray, None]:
        """The torques."""
        return self.torque * np.sign(observations[:, 2]), None


def policies(run: Run) -> dict[str, Any]:
    """The two agents and, on Pendulum vectors, eight more policies."""
    found = {"deconfounding agent": run.agent(), "vanilla agent": run.agent(vanilla=True)}
    if run.world == "pendulum":
        for share in (0.2, 0.4, 0.6, 0.8):
            found[f"{share:.0%} strong"] = Mixed(
                run.agent(), share, np.random.default_rng(run.seed)
            )
        found |= {"pump hard": Pump(1.9), "brake hard": Pump(-1.3)}
        found |= {"pump gently": Pump(0.7), "brake gently": Pump(-0.2)}
    return found


def scores(run: Run) -> dict[str, dict[str, Any]]:
    """Each policy's true reward a step, and three opinions of it, all from the test log."""
    model, data, n = run.model(), run.test.data, min(10_000, len(run.test.data))
    adjusted, unadjusted = (
        RolloutScorer(model, data, adjust=adjust, random_state=run.seed) for adjust in (True, False)
    )
    starts, figures = run.test.states[:n, 0], {}
    for name, policy in list(policies(run).items())[: 3 if run.args.quick else None]:
        played = run.test_simulator.run(policy, steps=HORIZON, start=starts, random_state=run.seed)
        figures[name] = {
            "truth": played.returns.mean() / HORIZON,
            "estimate": (estimate := adjusted.score(policy, HORIZON)),
            "embedding": estimate.value,
            "unadjusted": unadjusted.score(policy, HORIZON).value,
            "model": model.rollout(data[:n], policy, HORIZON, run.seed).expected_rewards.mean(),
        }
    ours, theirs = figures["deconfounding agent"], figures["vanilla agent"]
    ours["lead"] = adjusted.difference(ours["estimate"], theirs["estimate"])
    return figures


def summary(world: str, seeds: list[dict[str, dict[str, Any]]]) -> dict[str, str]:
    """The deconfounding agent's lead over the vanilla one, by each opinion."""
    pairs = [(figures["deconfounding agent"], figures["vanilla agent"]) for figures in seeds]
    leads = {
        key: each((ours[key] - theirs[key] for ours, theirs in pairs), "+.1f")
        for key in ("truth", "embedding", "unadjusted", "model")
    }
    rows = [row for figures in seeds for row in figures.values()]
    covered = sum(abs(r["truth"] - r["embedding"]) <= 1.96 * r["estimate"].stderr for r in rows)
    return {
        "World": world,
        "Truth": leads["truth"],
        "Embedding": leads["embedding"],
        "Standard error": f"{np.mean([ours['lead'].stderr for ours, _ in pairs]):.1f}",
        "Unadjusted": leads["unadjusted"],
        "Model's own": leads["model"],
        "Scores that cover": f"{covered} of {len(rows)}",
        "Marked reliable": f"{sum(row['estimate'].diagnostics.reliable for row in rows)}",
    }


def ranking(seeds: list[dict[str, dict[str, Any]]]) -> list[dict[str, str]]:
    """The policies' mean figures over the seeds, and each seed's rank correlations."""
    keys = {"Truth": "truth", "Embedding": "embedding", "Unadjusted": "unadjusted"}
    keys["Model's own"] = "model"
    rows = [
        {"Policy": name}
        | {k: f"{np.mean([s[name][v] for s in seeds]):.1f}" for k, v in keys.items()}
        for name in sorted(seeds[0], key=lambda name: -seeds[0][name]["truth"])
    ]

    def correlation(figures: dict[str, dict[str, Any]], key: str) -> float:
        return spearmanr([(row["truth"], row[key]) for row in figures.values()]).statistic

    last = {k: each((correlation(s, v) for s in seeds), ".2f") for k, v in keys.items()}
    return [*rows, {"Policy": "Rank correlation, seed by seed"} | last | {"Truth": ""}]


DAMAGE: dict[str, Callable[[Any], Any]] = {
    "none": lambda network: None,
    "states move 20% too little": lambda network: network.filter.usual_change.mul_(0.8),
    "actions move the state backwards": lambda n: n.filter.drift[0].weight[:, -1].neg_(),
    "rewards 5 too high": lambda network: network.reward.scaler.mean.add_(5),
    "strata equally common": lambda network: network.strata.prior_logits.zero_(),
}


def damaged(model: DeconfoundingModel, damage: str) -> DeconfoundingModel:
    """A copy with one flaw."""
    broken = copy.deepcopy(model)
    DAMAGE[damage](broken.network_)
    return broken


def power(runs: list[Run]) -> list[dict[str, str]]:
    """The check's verdict on fitted models, whole and damaged."""
    rows = []
    for damage in list(DAMAGE)[: 1 if runs[0].args.quick else None]:
        checks = [
            check_rollouts(damaged(run.model(), damage), run.test.data, random_state=run.seed)
            for run in runs
        ]
        pvalues, horizons = zip(*((c.pvalue, c.trusted_horizon) for c in checks), strict=True)
        rows.append(
            {"Damage": damage, "p": each(pvalues, ".3f"), "Trusted horizon": each(horizons, "d")}
        )
    return rows


def level(run: Run) -> dict[str, str]:
    """How often the check rejects the true simulator."""
    checks = []
    for trial in range(1 if run.args.quick else 1000):
        real, other = (run.simulator.log(100, random_state=10_000 + 2 * trial + i) for i in (0, 1))
        checks.append(check_rollouts(run.model(), real.data, [1, 4], trial, simulated=other.data))
    return {
        "Runs": f"{len(checks):,}",
        "Checks that reject": f"{np.mean([check.pvalue <= 0.05 for check in checks]):.1%}",
        "Single tests with p ≤ 0.05": f"{np.mean([c.table['pvalue'] <= 0.05 for c in checks]):.1%}",
    }


def main() -> None:
    args = options(__doc__, ["pendulum", "cartpole", "pendulum-images"])
    leads, verdicts = [], []
    for world in args.worlds:
        seeds, checks = [], []
        for seed in args.seeds:
            run = Run(world, seed, args)
            seeds.append(scores(run))
            if not args.quick:
                checks.append(check_rollouts(run.model(), run.test.data, random_state=seed))
        leads.append(summary(world, seeds))
        verdicts.append(
            {"World": world, "Trusted horizon": each((c.trusted_horizon for c in checks), "d")}
        )
        if world == "pendulum":
            print_table("Mean reward a step of Pendulum policies", ranking(seeds))
            runs = [run] if args.quick else [Run(world, seed, args) for seed in args.seeds]
            print_table("The MMD check of Pendulum models, 2,000 sequences a side", power(runs))
            print_table("The MMD check of the true simulator, 100 a side", [level(runs[0])])
    print_table("The deconfounding agent's lead a step, seed by seed", leads)
    print_table("The MMD check of the fitted models, of 4 steps tested", verdicts)


if __name__ == "__main__":
    main()
