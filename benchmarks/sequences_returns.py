"""Where episodes end and the confounder moves the state: are returns right, and do agents help?"""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from _sequences import Run, each, options, print_table, strata_auc
from sklearn.ensemble import HistGradientBoostingClassifier

from cme import Estimate
from drl import ActorCritic, DeconfoundingModel, Trajectories
from evaluation.sequences import ReturnScorer, score_returns
from evaluation.simulated.churn import ChurnWorld
from evaluation.simulated.episodes import EpisodicWorld, Rule, SimulatedEpisodes
from evaluation.simulated.sepsis import Patients, sepsis

TRAITS = {"churn": "binary", "churn-unconfounded": "none", "churn-graded": "graded"}
WITH_AGENTS = ["sepsis", "churn"]


def trajectories(log: SimulatedEpisodes) -> Trajectories:
    roles = {role: role for role in log.roles()}
    return Trajectories.from_frame(log.frame(), context=list(log.X), outcome="reward", **roles)


@dataclass
class EpisodicRun(Run):
    """5,000 episodes to fit, and as many to score on."""

    @cached_property
    def truth(self) -> EpisodicWorld:
        if self.world == "sepsis":
            return sepsis(self.args.data, hidden=True)
        return ChurnWorld(TRAITS[self.world], 4 if self.args.quick else 20)

    @cached_property
    def logs(self) -> list[SimulatedEpisodes]:
        n = 200 if self.args.quick else 5000
        return [self.truth.draw(n, self.seed + shift) for shift in (0, 1000)]

    def model(self, vanilla: bool = False) -> DeconfoundingModel:
        blank = DeconfoundingModel(1 if vanilla else "auto", random_state=self.seed)
        blank.set_params(**{"effort": 0.005, "hidden": 8} if self.args.quick else {})
        name = "vanilla" if vanilla else "model"
        return self.fitted(name, blank, lambda: (trajectories(self.logs[0]),))

    def play(self, agent: ActorCritic) -> float:
        """The true return, from 20,000 episodes. The batch shrinks as they end."""
        world, rng, n = self.truth, np.random.default_rng(0), 100 if self.args.quick else 20_000
        state, memory, total = world.start(n, rng), None, 0.0
        for _ in range(world.horizon):
            action, memory = agent.predict(world.observe(state), memory)
            state, reward, ended = world.advance(state, action, rng)
            state, memory, total = state[~ended], memory[~ended], total + reward.sum()
        return total / n

    def policies(self) -> dict[str, Rule | None]:
        """From the logger to far from it."""
        world, log = self.truth, self.logs[0]
        cloner = HistGradientBoostingClassifier(max_iter=2 if self.args.quick else 100)
        cloned = cloner.set_params(random_state=0).fit(log.X, log.action).predict
        found = {"logger": None, "cloning": cloned, "best rule": world.best}
        if self.args.quick:
            return found
        found |= {"best rule, half random": world.noisy_best(0.5), "random": world.noisy_best(1)}
        constant = (0, 4, 7) if self.world == "sepsis" else (0, 1)
        return found | {f"always {a}": lambda X, a=a: np.full(len(X), a) for a in constant}


@dataclass
class Scored:
    truth: float
    estimate: Estimate

    @property
    def error(self) -> float:
        return self.estimate.value - self.truth

    @property
    def covers(self) -> bool:
        low, high = self.estimate.interval()
        return low <= self.truth <= high

    @property
    def reliable(self) -> bool:
        return self.estimate.diagnostics.reliable

    def __format__(self, style: str) -> str:
        """The error, with a ‡ if the interval misses the truth and a † if it is unreliable."""
        return f"{self.error:{style}}{'‡' * (not self.covers)}{'†' * (not self.reliable)}"


def score(run: EpisodicRun) -> dict[str, Scored]:
    world, held = run.truth, trajectories(run.logs[1])
    scorer = ReturnScorer(
        run.model(), held, world.horizon, cross_check=not run.args.quick, random_state=run.seed
    )
    found = {name: Scored(world.value(p), scorer.score(p)) for name, p in run.policies().items()}
    if run.world in WITH_AGENTS:
        estimate = score_returns(
            run.model(), run.agent(), held, world.horizon, run.seed, cross_check=not run.args.quick
        )
        found["agent"] = Scored(run.play(run.agent()), estimate)
    return found


def strata(run: EpisodicRun) -> dict[str, Any]:
    model, log, data = run.model(), run.logs[1], trajectories(run.logs[1])
    first, auc = log.state[data.first], np.nan
    if run.world in ("sepsis", "churn") and model.n_strata_ > 1:
        hidden = run.truth.diabetic(first) if isinstance(run.truth, Patients) else first[:, 0]
        auc = strata_auc(hidden, model.confounder_posterior(data))
    warned = [check.name for check in model.diagnostics_.checks if not check.passed]
    warned += ["unclear"] * bool(model.diagnostics_.unclear)
    return {"strata": model.n_strata_, "auc": auc, "warned": ", ".join(warned) or "none"}


def agents(scored: dict[str, Scored]) -> dict[str, float]:
    """True returns. The best rule sees no stratum; in sepsis it treats no one as diabetic."""
    return {name: scored[name].truth for name in ("logger", "cloning", "best rule", "agent")}


def main() -> None:
    args = options(__doc__, [*TRAITS, "sepsis"])
    warnings.filterwarnings("ignore", "'income' lies well outside")  # a few of 20,000 normal draws
    models, played = [], []
    for world in (world for world in args.worlds if args.data or world != "sepsis"):
        runs = [EpisodicRun(world, seed, args) for seed in args.seeds]
        found, scores = [strata(run) for run in runs], [score(run) for run in runs]
        reliable = [s for seed in scores for s in seed.values() if s.reliable]
        models.append(
            {
                "World": world,
                "Strata": each((f["strata"] for f in found), "d"),
                "AUC": each((f["auc"] for f in found), ".3f").replace("nan", "–"),
                "Warnings": " / ".join(f["warned"] for f in found),
                "Reliable": f"{len(reliable)} of {sum(map(len, scores))}",
                "Of those, cover": sum(s.covers for s in reliable),
                "CPU seconds": each((run.costs["model"]["seconds"] for run in runs), ".0f"),
            }
        )
        rows = [
            {
                "Policy": name,
                "Truth": f"{np.mean([s[name].truth for s in scores]):.3g}",
                "Error": " / ".join(f"{s[name]:+.2g}" for s in scores),
                "Standard error": f"{np.mean([s[name].estimate.stderr for s in scores]):.2g}",
            }
            for name in scores[0]
        ]
        print_table(f"Returns in {world}", rows)
        if world in WITH_AGENTS:
            seeds = [agents(scored) for scored in scores]
            cells = {key.capitalize(): each((s[key] for s in seeds), ".3g") for key in seeds[0]}
            played.append({"World": world} | cells)
    print_table("The fitted models", models)
    print_table("True returns", played)


if __name__ == "__main__":
    main()
