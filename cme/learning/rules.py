"""One learned rule for each kind of action, and the ascent that they share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import softmax
from scipy.stats import norm

from cme.actions import Continuous, Discrete, Slate
from cme.actions.slate import item_table, slate_array
from cme.data.columns import check_aligned
from cme.features.adaptive import SCALE_ROWS, Features, Geometry
from cme.features.given import KernelFeatures
from cme.learning.objective import Objective
from cme.nuisance.outcome import OutcomeModel
from cme.policies import GaussianPolicy, PlackettLucePolicy, SoftmaxPolicy, slate_probability

RANK, WIDTH = 200, 1_000  # of a kernel policy: enough for a boundary, and quick to ascend


def _policy_features(
    model: OutcomeModel, x: np.ndarray, rng: np.random.Generator
) -> Features | KernelFeatures:
    own, kernel, log = model.predictor.features, model.settings.kernel, model.log
    if isinstance(own, Features):
        geometry = Geometry.plain(own.relevance[: x.shape[1]])
        return Features.fit(x, x[:, :0], geometry, RANK, WIDTH, rng)
    assert kernel is not None
    return KernelFeatures.fit(kernel, log.encoder, log.sample_frame[: len(x)], x[:, :0], RANK, rng)


class Rule(ABC):
    """A parametric policy on a design matrix: a constant and the columns, and with `kernel` the
    Gaussian features too. `log_rows` places the objective's rows in the user's log."""

    batch, rate = 128, 0.03
    policy: Any

    def fit(
        self, objective: Objective, kernel: bool, log_rows: np.ndarray, rng: np.random.Generator
    ) -> Self:
        model, x = objective.model, objective.support.x
        self.encoder, self.actions = model.log.encoder, model.space
        self.basis = _policy_features(model, x[:SCALE_ROWS], rng) if kernel else None
        design = self._start(objective, self._design(x), log_rows)
        self._ascend(objective, design, log_rows, rng)
        return self

    def _design(self, x: np.ndarray) -> np.ndarray:
        if self.basis:
            return self.basis(x, x[:, :0])
        return np.column_stack([np.ones(len(x)), x])

    def design(self, frame: pd.DataFrame) -> np.ndarray:
        return self._design(self.encoder(frame))

    def _ascend(
        self,
        objective: Objective,
        design: np.ndarray,
        log_rows: np.ndarray,
        rng: np.random.Generator,
        steps: int = 300,
    ) -> None:
        """Adam on batches of rows, along Σ π(a|x) Q(x, a) ∇log π(a|x)."""
        mean, square = 0.0, 0.0
        for step in range(1, steps + 1):
            rows = rng.integers(len(design), size=self.batch)
            policy = self._on(log_rows[rows])
            draws = policy.draw(design[rows], rng)
            q = self._q(objective, rows, log_rows[rows], draws.actions)
            gradient = policy.score(
                design[rows], draws.actions, draws.probabilities * draws.advantages(q)
            )
            mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
            # Adam's floor is the typical gradient, so that faint features are not magnified.
            size = np.sqrt((square + 0.1 * np.mean(square)) / (1 - 0.99**step)) + 1e-12
            rate = self.rate * min(1, 2 * (1 - step / steps))
            self.policy.parameters += rate * mean / (1 - 0.9**step) / size

    def _on(self, log_rows: np.ndarray) -> Any:
        return self.policy

    @abstractmethod
    def _start(self, objective: Objective, design: np.ndarray, log_rows: np.ndarray) -> np.ndarray:
        """Sets `policy`, and returns the design to train on."""

    @abstractmethod
    def _q(
        self, objective: Objective, rows: np.ndarray, log_rows: np.ndarray, actions: np.ndarray
    ) -> np.ndarray: ...

    @abstractmethod
    def predict(self, frame: pd.DataFrame, item_features: Any) -> np.ndarray: ...

    @abstractmethod
    def predict_proba(self, frame: pd.DataFrame, action: Any, item_features: Any) -> np.ndarray: ...


class DiscreteRule(Rule):
    """A softmax over the supported actions. The kernel policy also reads the outcome model's
    prediction for each action, which lets it follow thresholds that smooth features blur."""

    batch, rate = 1024, 0.1

    def _start(self, objective: Objective, design: np.ndarray, log_rows: np.ndarray) -> np.ndarray:
        assert isinstance(self.actions, Discrete)
        self.space, self.predictor = self.actions, objective.model.predictor
        self.support, self.floors = objective.support, objective.support.floors(0.0)
        rows, count = np.arange(len(design)), self.space.n_cells
        parts = [objective.parts(rows, np.full(len(rows), code)) for code in range(count)]
        predicted, self.table = (np.column_stack(columns) for columns in zip(*parts, strict=True))
        self.spread = float(predicted.std(axis=1).mean()) or 1.0
        self.policy = SoftmaxPolicy(np.zeros((design.shape[1], count)))
        if not self.basis:
            return design
        self.policy.parameters = np.vstack([self.policy.parameters, objective.sign * np.eye(count)])
        return np.hstack([design, self._contrasts(predicted)])

    def _contrasts(self, predicted: np.ndarray) -> np.ndarray:
        return (predicted - predicted.mean(axis=1, keepdims=True)) / self.spread

    def _q(
        self, objective: Objective, rows: np.ndarray, log_rows: np.ndarray, actions: np.ndarray
    ) -> np.ndarray:
        return self.table[rows]

    def predict_proba(self, frame: pd.DataFrame, action: Any, item_features: Any) -> np.ndarray:
        design, n, count = self.design(frame), len(frame), self.space.n_cells
        x = self.encoder(frame)
        if self.basis:
            phi = self.predictor.features(x, x[:, :0])
            predicted = [self.predictor(x, np.full(n, cell), phi=phi) for cell in range(count)]
            design = np.hstack([design, self._contrasts(np.column_stack(predicted))])
        expected = self.support.expect(x)
        allowed = np.all(expected >= self.floors[:, None, :], axis=0)
        allowed &= ~np.column_stack([self.support.holes(cell).contain(x) for cell in range(count)])
        allowed[np.arange(n), expected[1].argmax(axis=1)] = True  # what the logger would do
        chances = softmax(np.where(allowed, design @ self.policy.parameters, -np.inf), axis=1)
        if action is None:
            return chances
        check_aligned(n, action=action)
        return chances[np.arange(n), self.space.encode(np.ravel(action))]

    def predict(self, frame: pd.DataFrame, item_features: Any) -> np.ndarray:
        return self.space.levels[self.predict_proba(frame, None, None).argmax(axis=1)]


class ContinuousRule(Rule):
    """A Gaussian on standardised doses, started at the logger's mean."""

    def _start(self, objective: Objective, design: np.ndarray, log_rows: np.ndarray) -> np.ndarray:
        assert isinstance(self.actions, Continuous)
        self.space, doses = self.actions, objective.support.action
        start = np.linalg.solve(design.T @ design + np.eye(design.shape[1]), design.T @ doses)
        scale = 0.25 * (doses - design @ start).std(axis=0) + 1e-6
        self.policy, self.rate = GaussianPolicy(start, scale, n_draws=4), 0.12 * float(scale.mean())
        return design

    def _q(
        self, objective: Objective, rows: np.ndarray, log_rows: np.ndarray, actions: np.ndarray
    ) -> np.ndarray:
        return objective.of_draws(rows, actions)

    def predict(self, frame: pd.DataFrame, item_features: Any) -> np.ndarray:
        doses = self.space.decode(self.policy.predict(self.design(frame)))
        return doses[:, 0] if doses.shape[1] == 1 else doses

    def predict_proba(self, frame: pd.DataFrame, action: Any, item_features: Any) -> np.ndarray:
        if action is None:
            raise ValueError("A dose has a density, not a probability: pass action=, a dose a row.")
        check_aligned(len(frame), action=action)
        vectors = self.space.encode(np.asarray(self.space.in_order(action))[:, None])[:, 0]
        density = norm.pdf(vectors, self.policy.predict(self.design(frame)), self.policy.scale)
        return np.prod(density, axis=1) * self.space.stretch(vectors)


class SlateRule(Rule):
    """Plackett–Luce over the items that the log has shown."""

    batch = 64

    def _start(self, objective: Objective, design: np.ndarray, log_rows: np.ndarray) -> np.ndarray:
        space = self.actions
        assert isinstance(space, Slate)
        if space.items is None:
            raise ValueError(
                "Learning slates needs items to choose from: pass ids and item_features."
            )
        self.space, self.own_items, self.ids = space, space.items.ndim == 3, space.ids[space.shown]
        spread = space.items.reshape(-1, space.width).std(axis=0)
        self.spread = np.where(spread > 0, spread, np.inf)
        self.items = space.items[..., space.shown, :] / self.spread
        start = np.zeros((design.shape[1], space.width))
        self.policy = PlackettLucePolicy(start, self.items, space.length, n_draws=8)
        return design

    def _on(self, log_rows: np.ndarray) -> PlackettLucePolicy:
        return replace(
            self.policy, item_features=self.items[log_rows] if self.own_items else self.items
        )

    def _q(
        self, objective: Objective, rows: np.ndarray, log_rows: np.ndarray, actions: np.ndarray
    ) -> np.ndarray:
        return objective.of_draws(rows, self.space.encode(self.ids[actions], log_rows))

    def _scores(self, frame: pd.DataFrame, item_features: Any) -> np.ndarray:
        """(n, n_items), with −∞ for an item never shown."""
        policy, shown = self.policy, self.space.shown
        if self.own_items != (item_features is not None):
            raise ValueError("Pass item_features here if, and only if, each row has its own items.")
        if self.own_items:
            items = item_table(item_features, len(frame))[0]
            if items.shape[1:] != (len(shown), self.space.width):
                raise ValueError(
                    f"item_features must have shape (n, {len(shown)}, {self.space.width})."
                )
            policy = replace(policy, item_features=items[:, shown] / self.spread)
        scores = np.full((len(frame), len(shown)), -np.inf)
        scores[:, shown] = policy.scores(self.design(frame))
        return scores

    def predict(self, frame: pd.DataFrame, item_features: Any) -> np.ndarray:
        return self.space.ids[
            np.argsort(-self._scores(frame, item_features))[:, : self.space.length]
        ]

    def predict_proba(self, frame: pd.DataFrame, action: Any, item_features: Any) -> np.ndarray:
        scores = self._scores(frame, item_features)
        if action is None:
            return softmax(scores, axis=1)
        check_aligned(len(frame), action=action)
        return slate_probability(scores, self.space.positions(slate_array(action, "action")))[0]


RULES: dict[str, type[Rule]] = {
    "discrete": DiscreteRule,
    "continuous": ContinuousRule,
    "slate": SlateRule,
}
