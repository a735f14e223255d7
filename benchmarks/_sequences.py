"""The worlds, logs, cached fits and options that the sequences_* benchmarks share."""

from __future__ import annotations

import argparse
import json
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from _common import show
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import roc_auc_score

from drl import ActorCritic, AssumptionWarning, DeconfoundingModel, SequenceModel
from drl.envs import CartPole, ConfoundedLog, Confounding, Digits, Pendulum, Simulator

TABLES = {
    "state-dependent": Confounding(state_dependence=1.5),
    "other-tables": Confounding(
        prior=(0.6, 0.4),
        strong=(0.2, 0.75),
        good_if_strong=(0.6, 0.9),
        good_if_weak=(0.66, 0.95),
        good=5,
        bad=-100,
        noise=5,
    ),
    "three-strata": Confounding(
        prior=(0.5, 0.3, 0.2),
        strong=(0.1, 0.5, 0.9),
        good_if_strong=(0.95, 0.83, 0.68),
        good_if_weak=(0.89, 0.77, 0.63),
    ),
    "unconfounded": Confounding(strong=(0.35, 0.35)),
    "repeating": Confounding(
        prior=(1,), strong=(0.35,), good_if_strong=(0.89,), good_if_weak=(0.83,), persistence=0.6
    ),
}
PAPER_WORLDS = ["pendulum", "cartpole", "pendulum-images", "cartpole-images", "mnist"]


def options(
    description: str | None, worlds: Sequence[str], seeds: Sequence[int] = (0, 1, 2)
) -> argparse.Namespace:
    """Parse the command line, and put torch on one thread."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="one tiny run, to see that it works")
    parser.add_argument("--data", type=Path, help="a folder with mnist/ and sepsis/")
    parser.add_argument("--models", type=Path, help="keep fits here, for other runs to reuse")
    parser.add_argument("--figures", type=Path, help="write figures here")
    parser.add_argument("--worlds", nargs="+", default=list(worlds), choices=worlds)
    parser.add_argument("--seeds", nargs="+", type=int, default=list(seeds))
    args = parser.parse_args()
    if args.quick:
        args.worlds, args.seeds, args.models = args.worlds[:1], args.seeds[:1], None
    for folder in filter(None, (args.models, args.figures)):
        folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", AssumptionWarning)
    return args


@dataclass
class Run:
    """One world and seed: its logs, and the fits on them."""

    world: str
    seed: int
    args: argparse.Namespace

    def __post_init__(self) -> None:
        self.fits: dict[str, Any] = {}
        self.costs: dict[str, dict[str, float]] = {}

    @cached_property
    def simulator(self) -> Simulator:
        """The world that made the training log."""
        return self._simulator(held_out=False)

    @cached_property
    def test_simulator(self) -> Simulator:
        """The same, with digits that the training log never showed."""
        return self._simulator(held_out=True)

    @cached_property
    def log(self) -> ConfoundedLog:
        """140,000 training sequences. The models hold out their own validation split."""
        return self.simulator.log(400 if self.args.quick else 140_000, random_state=self.seed)

    @cached_property
    def test(self) -> ConfoundedLog:
        """28,000 other sequences."""
        n = 200 if self.args.quick else 28_000
        return self.test_simulator.log(n, random_state=1000 + self.seed)

    def model(self, vanilla: bool = False) -> DeconfoundingModel:
        """The default model, or its twin with one stratum and the same states. On vectors it
        is told the number of strata."""
        strata: Any = max(2, len(self.simulator.confounding.prior))
        strata = 1 if vanilla else "auto" if self.simulator.observation == "image" else strata
        effort = 0.03 if self.args.quick else 1.0
        blank = DeconfoundingModel(strata, effort=effort, random_state=self.seed)
        # The first stage sees no reward, so the two MNIST worlds can share it.
        source = Run("mnist", self.seed, self.args) if self.world == "mnist-scaled" else None
        source = self if vanilla else source
        return self.fitted(
            "vanilla" if vanilla else "model",
            blank,
            lambda: (self.log.data,),
            named=lambda: {"state_from": source and source.model()},
        )

    def agent(self, vanilla: bool = False) -> ActorCritic:
        """The default agent, trained in one of the two models."""
        blank = ActorCritic(random_state=self.seed)
        blank.set_params(**{"n_iterations": 5} if self.args.quick else {})
        name = "vanilla-agent" if vanilla else "agent"
        return self.fitted(name, blank, lambda: (self.model(vanilla),))

    def fitted(
        self,
        name: str,
        blank: Any,
        arguments: Callable[[], tuple[Any, ...]],
        named: Callable[[], dict[str, Any]] = dict,
    ) -> Any:
        """Fit `blank`, or load it from --models. What the fit cost goes into `costs`."""
        if name in self.fits:
            return self.fits[name]
        stem = f"{self.world}-{self.seed}-{name}"
        path = self.args.models and self.args.models / f"{stem}.safetensors"
        if path and path.exists():
            self.fits[name] = type(blank).load(path)
            self.costs[name] = json.loads(path.with_suffix(".json").read_text())
            return self.fits[name]
        given, by_name, start = arguments(), named(), time.process_time()
        self.fits[name] = blank.fit(*given, **by_name)
        self.costs[name] = {"seconds": time.process_time() - start}
        if path:
            path.with_suffix(".json").write_text(json.dumps(self.costs[name]))
            blank.save(path)
        return blank

    def treatments(self, n: int | None = None) -> tuple[np.ndarray, np.ndarray, float]:
        """Random strong and weak actions for the test log, and their original rewards' gap."""
        world, rng = self.simulator.world, np.random.default_rng(self.seed)
        strong, weak = (
            world.random_action(np.full(self.test.data.mask[:n].shape, kind), rng)
            for kind in (True, False)
        )
        states = self.test.states[:n].reshape(strong.size, -1)
        gap = world.reward(states, strong.ravel()) - world.reward(states, weak.ravel())
        return strong, weak, float(gap.mean())

    def contrast(self, model: SequenceModel, n: int | None = None) -> float:
        """The model's do-contrast of the extra reward, over `n` test sequences' states."""
        strong, weak, original = self.treatments(n)
        rewards = [model.expected_reward(self.test.data[:n], action) for action in (strong, weak)]
        return float(np.mean(rewards[0] - rewards[1])) - original

    def _simulator(self, held_out: bool) -> Simulator:
        if self.world.startswith("mnist"):
            path = self.args.data and self.args.data / "mnist" / "mnist_5k.npz"
            digits = np.load(path)["images"] if path else Digits().images
            digits = digits[(np.arange(len(digits)) % 5 == 0) == held_out]
            weight = 0.1 if self.world == "mnist-scaled" else 1.0
            return Simulator(Digits(digits, weight), observation="image")
        return Simulator(
            CartPole() if self.world.startswith("cartpole") else Pendulum(),
            TABLES.get(self.world, Confounding()),
            "image" if self.world.endswith("images") else "vector",
        )


def strata_auc(truth: np.ndarray, posterior: np.ndarray) -> float:
    """The mean AUC of each true stratum against the rest, under the best naming of the strata."""
    scores = np.array(
        [[roc_auc_score(truth == k, column) for column in posterior.T] for k in np.unique(truth)]
    )
    return float(scores[linear_sum_assignment(scores, maximize=True)].mean())


def by_figure(seeds: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Each seed's named figures, as each figure's values over the seeds."""
    return {name: [figures[name] for figures in seeds] for name in seeds[0]}


def each(values: Iterable[float], style: str) -> str:
    """One figure a seed, in one cell."""
    return " / ".join(format(value, style) for value in values)


def print_table(title: str, rows: Sequence[dict[str, Any]]) -> None:
    """A Markdown table under its title, as `_tables.py` reads it."""
    if rows:
        show(title, pd.DataFrame(rows))
