"""The outcome model m(x, a), with a prediction for each logged row that never saw its fold."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from cme.actions import ActionSpace
from cme.estimation.behaviour import Behaviour
from cme.estimation.features import Features
from cme.estimation.link import Link
from cme.estimation.pilot import find_geometry
from cme.estimation.regressor import Regressor, Training, stack
from cme.estimation.ridge import Ridge, by_key, products
from cme.estimation.scan import Block, Reader, Scan, logger
from cme.estimation.support import Support
from cme.inputs.log import Log
from cme.linalg.backend import Array, Backend, like, to_host

SUMS_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Settings:
    outcome_model: Any
    greater_is_better: bool
    backend: Backend
    budget: int
    seed: int


def predict_logged(block: Block, coefficients: Array) -> Array:
    """(n, m): each row's prediction at its logged action, from (F, C, r, m) coefficients."""
    xp, shape = block.reader.backend.xp, coefficients.shape[2:]
    flat = like(xp.reshape(coefficients, (-1, *shape)), block.phi)
    return by_key(block.keys, lambda key, phi: phi @ flat[key, ...], block.phi)


def _sums(n_folds: int, block: Block) -> tuple[tuple[Array, ...], tuple[()]]:
    n_keys, y = n_folds * block.reader.space.n_cells, block.put(block["y"][:, None])
    return (products(block.keys, n_keys, block.phi), products(block.keys, n_keys, block.phi, y)), ()


def _held_out(
    coefficients: Array, behaviour: Behaviour | None, block: Block
) -> tuple[tuple[()], tuple[Array, ...]]:
    guessed = (behaviour.propensities(block),) if behaviour else ()
    return (), (predict_logged(block, coefficients)[:, 0], *guessed)


def _other_predictions(regressor: Regressor, block: Block) -> tuple[tuple[()], tuple[Array]]:
    return (), (regressor.predict(block.x, block["action"], block["fold"]),)


class OutcomeModel:
    """The fit to one column of the outcome, which it standardises by `centre` and `scale`.

    `predictions` is (n, 2): the kernel's and the regressor's, which `blend` mixes. `guess` is each
    logged discrete action's guessed propensity. `withheld` names context columns to leave out.
    """

    guess: np.ndarray | None = None

    def __init__(
        self,
        log: Log,
        space: ActionSpace,
        settings: Settings,
        column: int = 0,
        withheld: tuple[Any, ...] = (),
    ) -> None:
        self.log, self.space, self.settings, self.column = log, space, settings, column
        self.centre, self.scale = float(self.y.mean()), float(self.y.std()) or 1.0
        y, n, cells = (self.y - self.centre) / self.scale, log.n_rows, space.n_cells
        wanted = 10 if n * cells <= 3_000 else 5 if n * cells <= 400_000 else 3
        self.folds = log.folds(wanted)
        self.n_folds = int(self.folds.max()) + 1
        visible = np.array([owner not in withheld for owner in log.encoder.owners] or [True])
        self.sample_x = log.encoder(log.sample_frame) * visible
        features = self._choose_features()
        dtype = "float32" if n > 20_000 else "float64"
        self.reader = Reader(log.encoder, visible, space, features, settings.backend, dtype)
        columns = {"action": log.action, "fold": self.folds}
        self.scan = Scan(self.reader, log.table, columns, settings.budget)

        sums, _ = self.scan.run("Fitting the kernel model", partial(_sums, self.n_folds), y=y)
        gram, cross = map(self.by_fold, sums)
        self.ridge = Ridge(gram, features.blocks)
        self.penalties = self.ridge.tune(cross, float(y @ y))[0]
        self.coefficients = self.ridge.coefficients(cross, self.penalties)
        step = partial(_held_out, self.coefficients, self._fit_behaviour())
        kernel, *guessed = self.scan.run("Predicting held-out rows", step)[1]
        self.guess = guessed[0] if guessed else None
        self.link = Link.fit(kernel[log.sample].astype(float), y[log.sample])
        kernel = self.link(kernel)
        self.regressor = self._fit_regressor(y, kernel)
        self.predictions, self.blend = np.column_stack([kernel, kernel]), np.array([1.0, 0.0])
        if self.regressor:
            step = partial(_other_predictions, self.regressor)
            self.predictions[:, 1] = self.scan.run("Predicting held-out rows", step)[1][0]
            stacked = isinstance(settings.outcome_model, str) and settings.outcome_model == "auto"
            self.blend = stack(self.predictions, y) if stacked else self.blend[::-1]
        self.residuals = (y - self.predictions @ self.blend) * self.scale

    @property
    def y(self) -> np.ndarray:
        return self.log.y[:, self.column]

    @cached_property
    def support(self) -> Support:
        return Support(self.log, self.space, self.sample_x, self.folds, self.settings.seed)

    def by_fold(self, sums: Array) -> Array:
        """Sums by key as sums by fold and cell."""
        return self.settings.backend.xp.reshape(sums, (self.n_folds, -1, *sums.shape[1:]))

    def _choose_features(self) -> Features:
        log, space, n = self.log, self.space, self.log.n_rows
        rng = np.random.default_rng(self.settings.seed)
        rows = log.sample[: np.clip(2_000 * space.n_cells, 6_000, 20_000)]
        x, v = self.sample_x[: len(rows)], space.vectors(log.action[rows])
        y = log.y[rows][:, np.roll(np.arange(log.y.shape[1]), -self.column)[:8]]
        y = (y - y.mean(axis=0)) / np.where(np.ptp(y, axis=0) > 0, y.std(axis=0), 1)
        geometry = find_geometry(x, v, space.cells(log.action[rows]), y, rng)
        # The rank grows with the rows, until the time of a pass or the size of the sums binds.
        distinct = n if log.groups is None else min(n, 50 * len(np.unique(log.groups)))
        rank = min(3.5 * distinct**0.5, 300, max(150, (3e10 / n) ** 0.5))
        most = min((SUMS_BYTES / 8 / self.n_folds / space.n_cells) ** 0.5, 1_000)
        return Features(x, v, geometry, int(rank), int(most), rng)

    def _fit_behaviour(self) -> Behaviour | None:
        if self.space.n_cells == 1:
            return None
        rows = self.log.sample[: min(10_000, 1_000_000 // self.space.n_cells)]
        action, put = self.log.action[rows], self.settings.backend.put
        phi = self.reader.features(put(self.sample_x[: len(rows)]), put(self.space.vectors(action)))
        return Behaviour.fit(self.ridge, phi, action, self.folds[rows])

    def _fit_regressor(self, y: np.ndarray, kernel: np.ndarray) -> Regressor | None:
        choice, rows = self.settings.outcome_model, self.log.sample
        if isinstance(choice, str) and choice == "kernel":
            return None
        logger.info("Fitting the second outcome model (%s rows)", f"{len(rows):,}")
        action, folds = self.log.action[rows], self.folds[rows]
        training = Training(self.space, self.sample_x, action, y[rows], folds, self.settings.seed)
        if not isinstance(choice, str):
            return training.given(choice, self.centre, self.scale)
        return training.boosted(kernel[rows] if choice == "auto" else None)

    def predictor(self) -> Predictor:
        mean = to_host(self.settings.backend.xp.mean(self.coefficients, axis=0))[:, :, 0]
        return Predictor(
            self.reader, mean, self.link, self.regressor, self.blend, self.centre, self.scale
        )


@dataclass(frozen=True)
class Predictor:
    """The outcome model for new rows, on the host: the mean of the folds' fits."""

    reader: Reader
    coefficients: np.ndarray
    link: Link
    regressor: Regressor | None
    blend: np.ndarray
    centre: float
    scale: float

    def __call__(self, frame: pd.DataFrame, action: np.ndarray) -> np.ndarray:
        """m(x, a) for one encoded action a row."""
        x, space = self.reader.encode(frame), self.reader.space
        phi = self.reader.features.on_host(x, space.vectors(action))
        kernel = np.sum(phi * self.coefficients[space.cells(action)], axis=1)
        predicted = self.blend[0] * self.link(kernel)
        if self.regressor:
            folds = range(len(self.regressor.models))
            each = [self.regressor.predict(x, action, np.full(len(x), fold)) for fold in folds]
            predicted += self.blend[1] * np.mean(each, axis=0)
        return self.centre + self.scale * predicted
