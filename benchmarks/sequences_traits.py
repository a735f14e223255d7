"""A hidden trait that stays, flips or drifts: is the contrast right, and does the agent help?"""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from _sequences import by_figure, each, options, print_table
from sequences_returns import EpisodicRun, Scored, trajectories

from evaluation.sequences import ReturnScorer
from evaluation.simulated.episodes import SimulatedEpisodes
from evaluation.simulated.traits import EFFECT, TraitWorld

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
}
WITH_AGENTS = ["flips", "flips-marked", "drifts-last-reward"]


@dataclass
class TraitRun(EpisodicRun):
    """2,000 episodes of 8 steps to fit, and 1,000 to judge the agent on."""

    @cached_property
    def truth(self) -> TraitWorld:
        return WORLDS[self.world]

    @cached_property
    def logs(self) -> list[SimulatedEpisodes]:
        n = 100 if self.args.quick else 1000
        return [self.truth.draw(2 * n, self.seed), self.truth.draw(n, self.seed + 1000)]


def contrast(run: TraitRun) -> dict[str, Any]:
    """One seed's contrast, against the mean effect over the logged steps."""
    log, model = run.logs[0], run.model()
    truth = EFFECT + run.truth.interaction * log.state[:, 0].mean()
    return {
        "scored": Scored(truth, model.contrast(trajectories(log), 1, 0)),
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
                "Strata": " / ".join(got["strata"]),
                "Error": " / ".join(map(str, got["scored"])),
                "Standard error": f"{np.mean([s.estimate.stderr for s in got['scored']]):.3f}",
                "CPU seconds": each(got["seconds"], ".0f"),
            }
        )
        if world in WITH_AGENTS:
            got = by_figure([agent(run) for run in runs])
            agents.append(
                {
                    "World": world,
                    "Gap closed": each(got["closed"], ".0%"),
                    "True gain": each((gain.truth for gain in got["gain"]), "+.2f"),
                    "Error of its estimate": " / ".join(map(str, got["gain"])),
                    "Verdict": " / ".join(gain.estimate.verdict for gain in got["gain"]),
                }
            )
    legend = "* misses the truth, † is marked unreliable"
    print_table(f"The contrast, which is truly {EFFECT}; s switches, {legend}", contrasts)
    print_table(f"The agent against the logger; {legend}", agents)


if __name__ == "__main__":
    main()
