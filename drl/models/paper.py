"""The model as published, fitted end to end."""

from __future__ import annotations

import math
from dataclasses import asdict
from typing import Any, Literal, Self

import pandas as pd
import torch
from torch import Tensor

from drl.models.base import SequenceModel
from drl.models.cautions import warn_of
from drl.models.dynamics import Batch
from drl.models.layout import Layout
from drl.models.paper_graph import PaperDynamics
from drl.networks import Draws
from drl.training import Trainer, require_choice, require_counts
from drl.trajectories import Array, Trajectories

_START_SEQUENCES = 4000


class PaperModel(SequenceModel):
    """The sequential variational auto-encoder of sec. 3, trained on the bound of eq. 19.

    Its states are inferred from the rewards too, so they can explain the rewards and leave the
    confounder empty. Use it to reproduce the paper, and `DeconfoundingModel` to decide.

    Parameters
    ----------
    state_dim, confounder_dim : int
        The sizes of z and u. `confounder_dim=0` is M_orin (App. C).
    architecture : "lean" or "paper"
        "paper" is Table 2, at a constant learning rate. "lean" has plain layers of width
        `hidden` and a falling rate. `PaperModel.paper()` also sets Table 1.
    n_samples : int
        The draws of u in eq. 20. They are fixed at `fit`.
    epochs, max_steps : int
        Training ends at the earlier of the two, or when the validation bound stalls.

    Attributes
    ----------
    history_ : DataFrame of the training and validation losses, minus eq. 19 a sequence.
    """

    network_: PaperDynamics

    def __init__(
        self,
        *,
        state_dim: int = 16,
        confounder_dim: int = 2,
        architecture: Literal["lean", "paper"] = "lean",
        hidden: int = 64,
        n_samples: int = 50,
        epochs: int = 100,
        max_steps: int | None = 3000,
        batch_size: int = 64,
        learning_rate: float = 0.003,
        validation_fraction: float = 0.1,
        device: str = "cpu",
        progress: bool = False,
        random_state: int | None = None,
    ) -> None:
        self.state_dim = state_dim
        self.confounder_dim = confounder_dim
        self.architecture = architecture
        self.hidden = hidden
        self.n_samples = n_samples
        self.epochs = epochs
        self.max_steps = max_steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.validation_fraction = validation_fraction
        self.device = device
        self.progress = progress
        self.random_state = random_state

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """The model of Tables 1 and 2."""
        sizes = {"architecture": "paper", "state_dim": 50, "confounder_dim": 2, "n_samples": 200}
        schedule = {"epochs": 400, "max_steps": None, "batch_size": 128, "learning_rate": 1e-4}
        preset: dict[str, Any] = sizes | schedule
        return cls(**preset | changes)

    def fit(self, data: Trajectories) -> Self:
        """Maximise eq. 19."""
        layout, draws = Layout.of(data), Draws(self.random_state, self.device)
        self._check(data)
        warn_of(data, learns_endings=False)
        network = self._blank(layout, draws).to(self.device)
        network.observations.fit(data, draws)
        network.actions.fit(data, draws)
        network.reward_range.fit(torch.as_tensor(data.rows.rewards[:, None], device=self.device))
        trainer = Trainer(len(data), self.validation_fraction, draws, self.progress)

        def loss(rows: Tensor) -> Tensor:
            # Validation reuses its noise, so that its losses differ by the weights alone.
            noise = draws if network.training else Draws(0, self.device)
            bound, auxiliary = network.bound(
                Batch.of(network.code(data[rows.cpu().numpy()])), noise
            )
            return -(bound + auxiliary).mean()

        steps = self.epochs * math.ceil(len(trainer.training) / self.batch_size)
        trainer.train(
            "bound",
            network,
            loss,
            steps=min(steps, self.max_steps or steps),
            batch_size=self.batch_size,
            learning_rate=self.learning_rate,
            anneal=self.architecture == "lean",
        )
        self.network_, self.history_ = network, pd.DataFrame(trainer.history)
        sample = data[trainer.training[:_START_SEQUENCES].cpu().numpy()]
        states = torch.as_tensor(self.row_states(sample), device=self.device)
        network.keep_starts(states, draws)
        return self

    def lower_bound(self, data: Trajectories, random_state: int | None = None) -> Array:
        """(n,): one draw of eq. 13 for each sequence, on the scales that the networks see."""
        draws = self._draws(random_state)
        return self._map(data, lambda steps, _: self.network_.bound(Batch.of(steps), draws)[0])

    def _summarise(self, posterior: Array) -> Array:
        return posterior[:, : posterior.shape[1] // 2]

    def _blank(self, layout: Layout, draws: Draws) -> PaperDynamics:
        sizes = self.state_dim, self.confounder_dim, self.n_samples
        return PaperDynamics(layout, *sizes, self.architecture == "paper", self.hidden, draws)

    def _check(self, data: Trajectories) -> None:
        require_counts(
            **{name: getattr(self, name) for name in ("state_dim", "hidden", "n_samples")}
        )
        require_counts(
            epochs=self.epochs, max_steps=1 if self.max_steps is None else self.max_steps
        )
        require_counts(0, confounder_dim=self.confounder_dim)
        require_counts(2, batch_size=self.batch_size)
        require_choice("architecture", self.architecture, "lean", "paper")
        if (usable := int((data.lengths >= 2).sum())) < 10:
            raise ValueError(
                f"Learning a transition takes at least 10 sequences of 2 or more steps, and "
                f"usually thousands; this log has {usable}."
            )

    def _describe(self) -> dict[str, Any]:
        return {"layout": asdict(self.network_.layout)}

    def _restore(
        self, fitted: dict[str, Any], tensors: dict[str, Tensor], device: str
    ) -> PaperDynamics:
        self.device = device
        return self._blank(Layout.restore(fitted["layout"]), Draws(0))
