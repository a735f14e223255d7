"""A hidden trait that stays, flips or drifts: is the contrast right, and does the agent help?"""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from _sequences import by_figure, each, options, print_table
from sequences_returns import EpisodicRun, Scored, trajectories

from drl import DeconfoundingModel
from evaluation.sequences import ReturnScorer
from evaluation.simulated.episodes import SimulatedEpisodes
from evaluation.simulated.traits import TraitWorld

WORLDS = {
    "flips": TraitWorld(persistence=0.94),
    "fixed": TraitWorld(),
    "fixed-faint": TraitWorld(response=0.25),
    "fixed-graded": TraitWorld("graded"),
    "fixed-noise": TraitWorld(luck_persistence=0.7),
    "flips-rarely": TraitWorld(persistence=0.996),
    "flips-marked": TraitWorld(persistence=0.9, interaction=1.0, shown=("x0", "x1", "marker")),
    "drifts": TraitWorld("graded", persistence=0.9),
    "drifts-last-reward": TraitWorld("graded", persistence=0.9, shown=("x0", "x1", "last_reward")),
    "noise": TraitWorld("none", luck_persistence=0.7),
    "habit": TraitWorld("none", habit=2.5),
    "three-fixed": TraitWorld("three"),
    "three-switch": TraitWorld("three", persistence=0.9),
    "flips-yes-or-no": TraitWorld(persistence=0.94, yes_or_no=True),
    "flips-leaving": TraitWorld(persistence=0.94, leaving=0.15),
    "cured": TraitWorld(persistence=0.9, cure=0.2),
    "drifts-200x500": TraitWorld("graded", persistence=0.97, horizon=500),
    "drifts-140000x5": TraitWorld("graded", persistence=0.9, horizon=5),
}
EPISODES = {"drifts-200x500": 200, "drifts-140000x5": 140_000}
WITH_AGENTS = ["flips", "flips-marked", "drifts-last-reward", "cured"]


@dataclass
class TraitRun(EpisodicRun):
    """Unless `EPISODES` says otherwise, 2,000 to fit, and half as many to judge the agent on."""

    @cached_property
    def truth(self) -> TraitWorld:
        return WORLDS[self.world]

    @cached_property
    def logs(self) -> list[SimulatedEpisodes]:
        n = 200 if self.args.quick else EPISODES.get(self.world, 2000)
        return [self.truth.draw(n, self.seed), self.truth.draw(n // 2, self.seed + 1000)]

    def scored(self, model: DeconfoundingModel) -> Scored:
        """A model's contrast, against the mean effect over the logged steps."""
        log, reward = self.logs[0], self.truth.reward
        truth = np.mean(reward(log.state, 1) - reward(log.state, 0))
        return Scored(truth, model.contrast(trajectories(log), 1, 0))


def contrast(run: TraitRun) -> dict[str, Any]:
    """One seed's contrast and its cost."""
    model = run.model()
    return {
        "scored": run.scored(model),
        "strata": f"{model.n_strata_}{'s' * model.diagnostics_.switching}",
        "seconds": run.costs["model"]["seconds"],
    }


def agent(run: TraitRun) -> dict[str, Any]:
    """One seed's true and estimated gain of the agent over the logger."""
    world, held_out = run.truth, trajectories(run.logs[1])
    logger, played = world.value(), run.play(run.agent())
    best = world.best_return() if world.interaction else world.value(world.best)
    scorer = ReturnScorer(
        run.model(), held_out, cross_check=not run.args.quick, random_state=run.seed
    )
    return {
        "closed": (played - logger) / (best - logger),
        "gain": Scored(played - logger, scorer.compare(run.agent())),
    }


def main() -> None:
    args = options(__doc__, list(WORLDS), seeds=range(5))
    warnings.filterwarnings("ignore", ".* lies well outside")  # a few of 20,000 normal draws
    contrasts, agents = [], []
    for world in args.worlds:
        runs = [TraitRun(world, seed, args) for seed in args.seeds]
        got = by_figure([contrast(run) for run in runs])
        contrasts.append(
            {
                "World": world,
                "Truth": f"{np.mean([s.truth for s in got['scored']]):.2f}",
                "Strata": " / ".join(got["strata"]),
                "Error": " / ".join(f"{s:+.3f}" for s in got["scored"]),
                "Standard error": f"{np.mean([s.estimate.stderr for s in got['scored']]):.3f}",
                "Most CPU seconds": f"{max(got['seconds']):.0f}",
            }
        )
        if world in WITH_AGENTS:
            got = by_figure([agent(run) for run in runs])
            agents.append(
                {
                    "World": world,
                    "Gap closed": each(got["closed"], ".0%"),
                    "True gain": each((gain.truth for gain in got["gain"]), "+.2f"),
                    "Error of its estimate": " / ".join(f"{gain:+.2f}" for gain in got["gain"]),
                    "Verdict": " / ".join(gain.estimate.verdict for gain in got["gain"]),
                }
            )
    print_table("The contrast", contrasts)
    print_table("The agent against the logger", agents)


if __name__ == "__main__":
    main()
