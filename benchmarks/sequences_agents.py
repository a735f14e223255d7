"""Does the deconfounding agent beat its vanilla twin in the true environment?"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from _sequences import PAPER_WORLDS, Run, by_figure, each, options, print_table
from scipy.sparse import csr_array

from drl import ActorCritic
from drl.envs import Confounding, Episodes, Pendulum, Simulator

EPISODES = 200


class Planner:
    """Value iteration on a grid over the true Pendulum, for given weak and strong extra rewards."""

    torques = np.array([-2, -1.5, -1, -0.99, -0.5, 0, 0.5, 0.99, 1, 1.5, 2])

    def __init__(self, extra: np.ndarray, size: int, sweeps: int) -> None:
        self.world, self.size = Pendulum(), size
        self.extra = extra[self.world.is_strong(self.torques).astype(int)]
        axes = np.linspace(-np.pi, np.pi, size), np.linspace(-8, 8, size)
        rewards, moves = self._options(
            np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 2)
        )
        self.values = np.zeros(size**2)
        for _ in range(sweeps):
            self.values = (rewards + (moves @ self.values).reshape(rewards.shape)).max(1)

    def predict(self, observations: np.ndarray, state: Any = None) -> tuple[np.ndarray, None]:
        """The greedy torque."""
        cos, sin, speed = observations.T
        rewards, moves = self._options(np.column_stack([np.arctan2(sin, cos), speed]))
        return self.torques[
            (rewards + (moves @ self.values).reshape(rewards.shape)).argmax(1)
        ], None

    def _options(self, states: np.ndarray) -> tuple[np.ndarray, csr_array]:
        """Each torque's reward, and the bilinear weights of the grid points that it leads to."""
        n, k = len(states), len(self.torques)
        states, torques = np.repeat(states, k, 0), np.tile(self.torques, n)
        place = (self.world.advance(states, torques) / [np.pi, 8] + 1) / 2 * (self.size - 1)
        corner = np.minimum(place.astype(int), self.size - 2)
        steps = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
        weights = np.prod(1 - np.abs((place - corner)[:, None] - steps), -1)
        columns = (corner[:, None] + steps) @ [self.size, 1]
        entries = weights.ravel(), columns.ravel(), 4 * np.arange(n * k + 1)
        rewards = self.world.reward(states, torques).reshape(n, k) + self.extra
        return rewards, csr_array(entries, shape=(n * k, self.size**2))


@cache
def planners(quick: bool) -> list[Planner]:
    """The best policy for the logged reward, and the best policy."""
    tables = Confounding()
    size, sweeps = (21, 10) if quick else (161, 200)
    return [Planner(extra, size, sweeps) for extra in (tables.logged_means, tables.do_means)]


def play(run: Run, agent: Any, simulator: Simulator | None = None) -> Episodes:
    """Episodes of 200 steps. Within a seed, every agent gets the same first states."""
    n = 5 if run.args.quick else EPISODES
    return (simulator or run.test_simulator).run(agent, n, random_state=2000 + run.seed)


def measure(run: Run) -> dict[str, Any]:
    """One seed's figures."""
    ours, theirs = play(run, run.agent()), play(run, run.agent(vanilla=True))
    lead = ours.returns - theirs.returns
    figures = {
        "ours": ours.returns.mean(),
        "theirs": theirs.returns.mean(),
        "lead": f"{lead.mean():+,.0f} ± {lead.std(ddof=1) / len(lead) ** 0.5:.0f}",
        "strong": ours.strong_share.mean(),
        "their strong": theirs.strong_share.mean(),
        "seconds": run.costs["agent"]["seconds"],
    }
    if run.world.startswith("pendulum"):
        low, high = (
            play(run, planner, Simulator(Pendulum())).returns.mean()
            for planner in planners(run.args.quick)
        )
        upright = (np.abs(ours.states[:, -20:, 0]) < 0.5).all(1).mean()
        closed = (figures["ours"] - low) / (high - low)
        figures |= {"low": low, "high": high, "closed": closed, "upright": upright}
    return figures


def published(run: Run) -> dict[str, str]:
    """The paper's agent on a fiftieth of its schedule, in the same two models."""
    row = {"World": run.world}
    for label, vanilla in (("Deconfounding", False), ("Vanilla", True)):
        schedule = {"n_iterations": 1, "horizon": 5} if run.args.quick else {"n_iterations": 30}
        blank = ActorCritic.paper(random_state=run.seed, **schedule)
        agent = run.fitted(f"paper-{label}", blank, lambda v=vanilla: (run.model(v),))
        episodes = play(run, agent)
        row[label] = f"{episodes.returns.mean():,.0f} ({episodes.strong_share.mean():.0%} strong)"
    return row | {"CPU seconds": f"{run.costs['paper-Vanilla']['seconds']:.0f}"}


def main() -> None:
    args = options(__doc__, [*PAPER_WORLDS[:-1], "mnist-scaled", "unconfounded"])
    returns, gaps = [], []
    for world in args.worlds:
        seeds = [measure(Run(world, seed, args)) for seed in args.seeds]
        got = by_figure(seeds)
        returns.append(
            {
                "World": world,
                "Deconfounding": each(got["ours"], ",.0f"),
                "Vanilla": each(got["theirs"], ",.0f"),
                "Lead ± standard error": " / ".join(got["lead"]),
                "Strong actions": each(np.mean([got["strong"], got["their strong"]], 1), ".0%"),
                "CPU seconds": f"{np.mean(got['seconds']):.0f}",
            }
        )
        if "closed" in got:
            gaps.append(
                {
                    "World": world,
                    "Best for the logged reward": each(got["low"], ",.0f"),
                    "Best": each(got["high"], ",.0f"),
                    "Gap closed": each(got["closed"], ".1%"),
                    "Ends upright": each(got["upright"], ".0%"),
                }
            )
    print_table("Returns over 200 steps in the true environment", returns)
    print_table("Against planners that know the Pendulum", gaps)
    if "pendulum" in args.worlds:
        run = Run("pendulum", args.seeds[0], args)
        print_table("ActorCritic.paper(n_iterations=30), first seed", [published(run)])
        if args.figures:
            from evaluation.sequences import plot_agents

            agents = {"Deconfounding": run.agent(), "Vanilla": run.agent(vanilla=True)}
            episodes = {name: play(run, agent) for name, agent in agents.items()}
            figure = plot_agents(
                agents, run.test.data[:100], episodes, run.simulator.world.is_strong
            )
            figure.savefig(args.figures / "sequences-agents.png", dpi=90)


if __name__ == "__main__":
    main()
