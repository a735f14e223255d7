"""How far a model's rollouts can be told from real sequences."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from cme import mmd_test
from cme.kernels import Gaussian
from cme.results.display import Result, check_level, plain
from drl import SequenceModel, Trajectories
from drl.arguments import require_counts

_HORIZONS = (1, 2, 3, 4, 5, 10, 20)
_FEWEST_SEQUENCES = 20  # on each side of a test
_SMALLEST_SCALE = 0.5  # of the states' usual move: the least unit of their distance from a forecast
_BANDWIDTHS = (0.15, 0.4, 1.0)  # of the Gaussian kernels, times the root of the dimension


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
        """The least adjusted p-value, which is that of all the tests together."""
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
    require_counts(least=_FEWEST_SEQUENCES, n_sequences=n_sequences)
    model.check_log(data)
    rng = np.random.default_rng(random_state)
    size = min(n_sequences, len(data) // 2 if simulated is None else len(data))
    order = rng.permutation(len(data))
    real = data[order[: max(size, 1)]]
    other = data[order[-size:]] if simulated is None else simulated[:n_sequences]
    chosen = _testable_horizons(horizons, real=real, other=other, data=data)

    seed, steps = int(rng.integers(2**31)), chosen[-1] + 1
    real_paths = _Paths.of_log(model, real, steps)
    if simulated is None:
        other_paths = _Paths.of_rollouts(model, other, steps, seed)
    else:
        other_paths = _Paths.of_log(model, other, steps)

    rows, n_tests = [], 2 * len(chosen)
    n_permutations = round(3 * n_tests / level)  # an adjusted p-value can then reach level / 3
    for horizon in chosen:
        first, second = real_paths.through(horizon), other_paths.through(horizon)
        pooled = _Paths._make(map(np.concatenate, zip(first, second, strict=True)))
        for part, points in _test_points(pooled, rng).items():
            kernels = [Gaussian(factor * points.shape[1] ** 0.5) for factor in _BANDWIDTHS]
            A, B = np.split(points, [len(first.states)])
            test = mmd_test(A, B, seed, kernel=kernels, n_permutations=n_permutations, rank=100)
            rows.append((horizon, part, min(len(A), len(B)), test.statistic, test.pvalue))
    table = pd.DataFrame(rows, columns=["horizon", "part", "sequences", "mmd2", "pvalue"])
    return RolloutCheck(table.assign(adjusted=(table["pvalue"] * n_tests).clip(upper=1)), level)


def _testable_horizons(
    asked: int | Sequence[int] | None,
    *,
    real: Trajectories,
    other: Trajectories,
    data: Trajectories,
) -> list[int]:
    """The sorted horizons to test, or an error. At each, both sides, `real` and `other`, must have
    enough sequences that go on beyond it. `data` is the user's whole log."""

    def testable(horizon: int) -> bool:
        return all((side.lengths > horizon).sum() >= _FEWEST_SEQUENCES for side in (real, other))

    needed = 2 * _FEWEST_SEQUENCES
    longest = sum(map(testable, range(1, real.lengths.max())))
    if not longest:
        raise ValueError(
            f"A check needs {needed} sequences that are longer than one step; these are "
            f"{(data.lengths > 1).sum()}. Pass more held-out sequences."
        )
    chosen = list(filter(testable, _HORIZONS)) if asked is None else np.unique(asked).tolist()
    if not chosen or chosen[0] < 1 or chosen[-1] > longest:
        raise ValueError(
            f"A horizon must be at least 1, and needs {needed} sequences that are longer than it. "
            f"Here the longest is {longest}, and {chosen} were asked for. Pass more held-out "
            "sequences, or shorter horizons."
        )
    return chosen


class _Paths(NamedTuple):
    """The first steps of n sequences, real or imagined.

    Attributes:
        states: (n, steps, state size).
        forecasts: (n, steps, state size) the model's mean path from the first state, under the
            sequence's own actions.
        actions: (n, steps, action size) as the model encodes them.
        rewards: (n, steps).
        lengths: (n,) the steps that each sequence has.
    """

    states: np.ndarray
    forecasts: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of_log(cls, model: SequenceModel, data: Trajectories, steps: int) -> _Paths:
        """The first `steps` of logged sequences."""
        head = data.head(steps)
        states = head.pad(model.row_states(data)[data.position < steps])
        forecasts = model.predict_states(states[:, 0], head.actions)
        actions = model.encode_actions(head.actions)
        return cls(states, forecasts, actions, rewards=head.rewards, lengths=data.lengths)

    @classmethod
    def of_rollouts(cls, model: SequenceModel, data: Trajectories, steps: int, seed: int) -> _Paths:
        """Rollouts of the logging policy from the first states of `data`. Unless the model has
        learned endings, each is cut off where its logged sequence is."""
        rollouts = model.rollout(data, agent=None, horizon=steps, random_state=seed)
        forecasts = model.predict_states(rollouts.states[:, 0], rollouts.actions)
        actions = model.encode_actions(rollouts.actions)
        lengths = rollouts.running.sum(1) if model.ends_ else data.lengths
        return cls(rollouts.states, forecasts, actions, rewards=rollouts.rewards, lengths=lengths)

    def through(self, horizon: int) -> _Paths:
        """Steps 0 to `horizon`, of the sequences that have them all."""
        kept, steps = self.lengths > horizon, slice(horizon + 1)
        return _Paths(
            states=self.states[kept, steps],
            forecasts=self.forecasts[kept, steps],
            actions=self.actions[kept, steps],
            rewards=self.rewards[kept, steps],
            lengths=self.lengths[kept],
        )


def _test_points(paths: _Paths, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """A point for each path, in each of the two tests of its last step's horizon.

    "states" has the first state, the last state's distance from its forecast, and the mean action.
    "actions and rewards" has the state, action and reward of the step before the last, and the
    first action.
    """
    states, actions, rewards = paths.states.astype(float), paths.actions, paths.rewards[:, -2]
    # Ranks, so that rare extremes hide nothing; blurred, so that 1.001 passes for a logged 1.
    ranks = rankdata(rewards + rng.normal(0, 0.1 * rewards.std(), len(rewards)))
    # Without a floor on its scale, the least error in a deterministic world would stand out.
    floor = _SMALLEST_SCALE * (states[:, -1] - states[:, 0]).std(0) + 1e-4
    shrinkage = min(1.0, (2 / states.shape[-1]) ** 0.5)  # a wide state must not drown the reward
    of_states = [
        _standardised(states[:, 0], floor=1e-3),
        _standardised(states[:, -1] - paths.forecasts[:, -1], floor=floor),
        _standardised(actions[:, :-1].mean(1)),
    ]
    of_rewards = [
        shrinkage * _standardised(states[:, -2], floor=1e-3),
        _standardised(actions[:, 0]),
        _standardised(actions[:, -2]),
        _standardised(ranks[:, None]),
    ]
    return {"states": np.hstack(of_states), "actions and rewards": np.hstack(of_rewards)}


def _standardised(values: np.ndarray, floor: float | np.ndarray = 0.0) -> np.ndarray:
    """Each column less its mean, over its standard deviation or over `floor` if that is larger."""
    return (values - values.mean(0)) / np.maximum(values.std(0), floor + 1e-12)
