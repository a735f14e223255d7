"""The logs, fits and measures that the benchmarks of `PaperModel` share."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from _sequences import Run
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from drl import PaperModel, SequenceModel
from drl.envs import ConfoundedLog
from drl.envs.drawing import SQUARE
from evaluation.sequences import check_rollouts

IMAGES = {"max_steps": 1000, "batch_size": 128}
DIGITS = {"state_dim": 32, "hidden": 128, "max_steps": 1500, "learning_rate": 0.005}
SETTINGS: dict[str, dict[str, Any]] = {
    "pendulum": {},
    "pendulum-images": IMAGES,
    "cartpole-images": IMAGES,
    "mnist": IMAGES | DIGITS,
}
SHOWN = 500
CHECKED = 4000  # sequences a check, half on each side
QUICK = {"max_steps": 2, "batch_size": 8, "n_samples": 2}


class RepairedRun(Run):
    """A run with the repaired model, and with smaller logs of images."""

    @cached_property
    def log(self) -> ConfoundedLog:
        """The training sequences."""
        n = 140_000 if self.world == "pendulum" else 30_000
        return self.simulator.log(60 if self.args.quick else n, random_state=self.seed)

    @cached_property
    def test(self) -> ConfoundedLog:
        """Other sequences."""
        n = 60 if self.args.quick else 4000
        return self.test_simulator.log(n, random_state=1000 + self.seed)

    def repaired(self, name: str = "repaired", **changes: Any) -> PaperModel:
        """The repaired model with these changes, kept under `name`."""
        settings = SETTINGS[self.world] | changes | (QUICK if self.args.quick else {})
        blank = PaperModel.repaired(random_state=self.seed, **settings)
        return self.fitted(name, blank, lambda: (self.log.data,))

    def auc(self, model: PaperModel) -> float:
        """How well the model's u tells the test sequences' true strata apart."""
        return linear_auc(model.confounder_posterior(self.test.data), self.test.confounder)

    def forecast_error(self, model: PaperModel, given: int = 1) -> float:
        """The squared error of the steps after the first `given`, predicted from those and the
        actions, as a share of the mean observation's. Frames are compared with the clean ones."""
        data = self.test.data[:SHOWN]
        guessed = model.predict_sequence(data.observations[:, :given], 5, data.actions, 0)
        if self.world != "pendulum":
            return frame_error(guessed, self.clean, self, given)
        truth = data.observations
        return float(np.mean((guessed - truth)[:, given:] ** 2) / truth.var((0, 1)).mean())

    @cached_property
    def clean(self) -> np.ndarray:
        """The clean frames of the first test sequences."""
        return self.test_simulator.clean_frames(self.test)[:SHOWN]


def linear_auc(posterior: np.ndarray, truth: np.ndarray) -> float:
    """The AUC of the best linear reading of u, fitted on half of the sequences."""
    scaled = (posterior - posterior.mean(0)) / (posterior.std(0) + 1e-6)
    reader = LogisticRegression().fit(scaled[::2], truth[::2])
    return float(roc_auc_score(truth[1::2], reader.decision_function(scaled[1::2])))


def unflipped(frames: np.ndarray, run: Run) -> np.ndarray:
    """Models learn the noisy frames' mean, which is flip + (1 − 2 flip) · clean."""
    flip = run.simulator.flip
    return np.clip((frames - flip) / (1 - 2 * flip), 0, 1)


def frame_error(frames: np.ndarray, clean: np.ndarray, run: Run, first: int = 0) -> float:
    """The squared error from step `first` on, as a share of the mean frame's."""
    errors = (unflipped(frames, run) - clean)[:, first:]
    return float(np.mean(errors**2) / clean.var((0, 1)).mean())


def checks_passed(model: SequenceModel, run: Run) -> int:
    """Of seven MMD checks of step one, each on other held-out sequences."""
    test = Run(run.world, run.seed, run.args).test.data
    parts = (test[first : first + CHECKED] for first in range(0, len(test), CHECKED))
    return sum(check_rollouts(model, part, 1, run.seed).trusted_horizon for part in parts)


def consecutive(frames: np.ndarray) -> float:
    """The share of sequences whose squares make exactly one run of three."""
    lit = frames[SQUARE].mean((-2, -1)) > 0.6
    runs = [[start <= step < start + 3 for step in range(5)] for start in range(3)]
    return float((lit[:, None] == runs).all(-1).any(-1).mean())
