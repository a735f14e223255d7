"""How far a model's rollouts can be told from real sequences."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from cme import mmd_test
from cme.kernels import Gaussian
from cme.results.display import Result, check_level, plain
from drl import SequenceModel, Trajectories
from drl.arguments import require_counts

_HORIZONS = (1, 2, 3, 4, 5, 10, 20)
_FEWEST = 20
_TOLERANCE = 0.5
_BANDWIDTHS = (0.15, 0.4, 1.0)


@dataclass(frozen=True, eq=False, repr=False)
class RolloutCheck(Result):
    """MMD tests of imagined against real sequences, by horizon.

    Attributes:
        table: A row for each horizon and part: the sequences a side, the squared MMD, its
            p-value, and that p-value adjusted for the number of tests.
        level: The chance of rejecting a right model anywhere in the table.
    """

    table: pd.DataFrame
    level: float

    @property
    def pvalue(self) -> float:
        """Over all horizons and parts."""
        return float(self.table["adjusted"].min())

    @property
    def trusted_horizon(self) -> int:
        """The longest horizon tested before the first rejection; 0 if the first is rejected."""
        passed = self.table.groupby("horizon")["adjusted"].min().cummin() > self.level
        return int(max(passed.index[passed], default=0))

    def lines(self) -> list[str]:
        rejected = self.table[self.table["adjusted"] <= self.level]
        if rejected.empty:
            return [
                f"No difference between imagined and real sequences was found up to step "
                f"{self.trusted_horizon}, the furthest tested (p = {self.pvalue:.2g}, "
                f"{self.table['sequences'].min():,} sequences a side)."
            ]
        first = rejected.iloc[0]
        return [
            f"The imagined {first['part']} differ from real ones by step {first['horizon']} "
            f"(p = {first['adjusted']:.2g}). Treat rollouts that long as approximate."
        ]

    def to_dict(self) -> dict[str, Any]:
        found = {"pvalue": self.pvalue, "trusted_horizon": self.trusted_horizon}
        return dict(plain(found | {"tests": self.table.to_dict("records")}))

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()


def check_rollouts(
    model: SequenceModel,
    data: Trajectories,
    horizons: int | Sequence[int] | None = None,
    random_state: int | None = None,
    *,
    simulated: Trajectories | None = None,
    n_sequences: int = 2000,
    level: float = 0.05,
) -> RolloutCheck:
    """Test the model's rollouts under the logging behaviour against held-out sequences.

    Half of `data` lends its first states to the rollouts, and the other half stays real, so the
    samples are independent. Each horizon has two tests: of how the states stray from the
    model's forecast, given the first state and the actions; and of the action and reward, given
    the state and the first action.

    Args:
        model: Either kind of fitted model.
        data: Sequences that the model was not fitted on.
        horizons: Steps ahead, each shorter than the sequences. By default 1 to 5, 10 and 20, as
            far as the log goes.
        random_state: Fixes every draw.
        simulated: Sequences from another simulator, to test in place of the rollouts.
        n_sequences: The most sequences a side. With more, smaller flaws are rejected.
        level: The level of all the tests together.
    """
    check_level(level)
    require_counts(_FEWEST, n_sequences=n_sequences)
    model._fitted(data)
    rng = np.random.default_rng(random_state)
    size = min(n_sequences, len(data) // 2 if simulated is None else len(data))
    order = rng.permutation(len(data))
    real = data[order[: max(size, 1)]]
    other = data[order[-size:]] if simulated is None else simulated[:n_sequences]

    def testable(horizon: int) -> bool:
        return all((side.lengths > horizon).sum() >= _FEWEST for side in (real, other))

    longest = sum(map(testable, range(1, real.lengths.max())))
    chosen = list(filter(testable, _HORIZONS)) if horizons is None else np.unique(horizons).tolist()
    if not longest:
        raise ValueError(
            f"A check needs {2 * _FEWEST} sequences that are longer than one step; these are "
            f"{(data.lengths > 1).sum()}. Pass more held-out sequences."
        )
    if not chosen or chosen[0] < 1 or chosen[-1] > longest:
        raise ValueError(
            f"A horizon must be at least 1, and needs {2 * _FEWEST} sequences that are longer than "
            f"it. Here the longest is {longest}, and {chosen} were asked for. Pass more "
            "held-out sequences, or shorter horizons."
        )
    seed = int(rng.integers(2**31))
    steps, lengths = chosen[-1] + 1, [real.lengths, other.lengths]
    sides = [_opening(model, side, steps) for side in (real, simulated) if side]
    if simulated is None:
        rollouts = model.rollout(other, None, steps, seed)
        sides.append((rollouts.states, rollouts.actions, rollouts.rewards))
        if model.network_.ends:
            lengths[1] = rollouts.running.sum(1)
    coded = [_with_forecast(model, *side) for side in sides]

    rows, n_tests = [], 2 * len(chosen)
    draws = round(3 * n_tests / level)  # so that an adjusted p-value can reach a third of the level
    for horizon in chosen:
        kept = [length > horizon for length in lengths]
        pooled = [
            np.concatenate([ours[kept[0], : horizon + 1], theirs[kept[1], : horizon + 1]])
            for ours, theirs in zip(*coded, strict=True)
        ]
        path, forecast, actions, rewards = pooled
        ranks = _ranked(rewards[:, -2], rng)
        for part, points in _views(path, forecast, actions, ranks).items():
            kernels = [Gaussian(b * points.shape[1] ** 0.5) for b in _BANDWIDTHS]
            A, B = np.split(points, [kept[0].sum()])
            test = mmd_test(A, B, seed, kernel=kernels, n_permutations=draws, rank=100)
            rows.append((horizon, part, min(len(A), len(B)), test.statistic, test.pvalue))
    table = pd.DataFrame(rows, columns=["horizon", "part", "sequences", "mmd2", "pvalue"])
    return RolloutCheck(table.assign(adjusted=(table["pvalue"] * n_tests).clip(upper=1)), level)


def _opening(
    model: SequenceModel, data: Trajectories, steps: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The states, actions and rewards of the first steps."""
    head = data.head(steps)
    return head.pad(model.row_states(data)[data.position < steps]), head.actions, head.rewards


def _with_forecast(
    model: SequenceModel, states: np.ndarray, actions: np.ndarray, rewards: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The states, the model's forecast of them from the first, the coded actions, the rewards."""
    coded = model.network_.actions(actions)
    path = [coded.new_tensor(states[:, 0])]
    for action in coded.unbind(1)[:-1]:
        path.append(model.network_.next_state(path[-1], action, draws=None))
    return states, np.stack([z.cpu().numpy() for z in path], 1), coded.cpu().numpy(), rewards


def _ranked(rewards: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Ranks, so that rare extremes hide nothing; blurred, so that 1.001 passes for a logged 1."""
    return rankdata(rewards + rng.normal(0, 0.1 * rewards.std(), len(rewards)))


def _views(
    states: np.ndarray, forecast: np.ndarray, actions: np.ndarray, ranks: np.ndarray
) -> dict[str, np.ndarray]:
    """The points of a horizon's two tests. The last step shows only where the states got to."""

    def scaled(values: np.ndarray, floor: Any = 0.0) -> np.ndarray:
        return (values - values.mean(0)) / np.maximum(values.std(0), floor + 1e-12)

    states = states.astype(float)
    # Without a floor, the least error in a deterministic world would stand out.
    floor = _TOLERANCE * (states[:, -1] - states[:, 0]).std(0) + 1e-4
    missed = scaled(states[:, -1] - forecast[:, -1], floor)
    shrink = min(1.0, (2 / states.shape[-1]) ** 0.5)  # a wide state must not drown the reward
    return {
        "states": np.hstack([scaled(states[:, 0], 1e-3), missed, scaled(actions[:, :-1].mean(1))]),
        "actions and rewards": np.hstack(
            [
                shrink * scaled(states[:, -2], 1e-3),
                scaled(actions[:, 0]),
                scaled(actions[:, -2]),
                scaled(ranks[:, None]),
            ]
        ),
    }
