"""The model as published, and as repaired, fitted end to end."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import asdict, fields
from typing import Any, Literal, Self

import pandas as pd
import torch
from torch import Tensor

from cme.data.columns import ColumnLike
from cme.data.table import TableLike
from drl.arguments import require_choice, require_counts
from drl.draws import Draws
from drl.models.base import SequenceModel
from drl.models.images.forecast_errors import FORECAST_SEQUENCES
from drl.models.images.pixel_training import fit_pixel_decoder
from drl.models.inputs.layout import Layout
from drl.models.inputs.log_warnings import warn_of_oddities
from drl.models.inputs.observations import ObservationCoder
from drl.models.inputs.steps import EncodedLog, blocks
from drl.models.paper.categorical import CategoricalDynamics
from drl.models.paper.dynamics import PaperDynamics
from drl.models.paper.layers import Batch
from drl.models.paper.repairs import Repairs
from drl.training import Trainer
from drl.trajectories import Array, Trajectories

_START_SEQUENCES = 4000  # whose states are kept for rollouts to start from
_WARM_START_SEQUENCES = 20_000  # enough for a mixture of the actions
_IMAGE_STATE_DIM = 16  # enough for a few moving parts; handwriting takes twice that
_FULL_EFFORT_STEPS = 1000  # of the bound; after a shorter fit, the pixel decoder trains less too
_SWITCHES = [field.name for field in fields(Repairs) if field.default is False]
_PREREQUISITES = {"tables": ["binned"], "warm_start": ["categorical", "tables"]}


class PaperModel(SequenceModel):
    """The sequential variational auto-encoder of sec. 3, trained on the bound of eq. 19.

    As published, it leaves the confounder empty. `PaperModel.repaired()` turns on the switches
    that make it work. Neither checks its assumptions or gives intervals, as `DeconfoundingModel`
    does.

    Parameters
    ----------
    state_dim, confounder_dim : int
        The sizes of z and u. `confounder_dim=0` is the twin without a confounder, M_orin of App. C.
        `state_dim=None` gives a vector's state one number more than the vector, since spare ones
        fill with noise that slows an agent; an image's gets 16.
    architecture : "lean" or "paper"
        "paper" is Table 2, at a constant learning rate. "lean" has plain layers of width
        `hidden` and a falling rate. `PaperModel.paper()` also sets Table 1.
    n_samples : int
        The draws of a Gaussian u in eq. 20. They are fixed at `fit`.
    binned : bool
        The action and the reward get histograms, since a Gaussian fits no rare large penalty.
    categorical : bool
        u takes one of `confounder_dim` values, and is summed out exactly, since the noise of
        drawing it hides its small gain.
    tables : bool
        u reaches the histograms through tables of logits, which is a shorter way to the likelihood
        than their networks. Needs `binned`.
    warm_start : bool
        p(u) and p(a | u) start at a mixture fitted to the actions, since equal strata have no
        gradient to part them. Needs the three above.
    filtered : bool
        A state reads only the observations so far, and the actions before it, so that it cannot
        take u's place. An image's imagined states then stray from their forecasts as logged ones
        do.
    residual : bool
        The transition gives the change of the state, which is small beside its spread. If
        `filtered`, the state also starts as a copy of the observation, unless that is raw pixels.
    blind_decoder : bool
        The observation depends on z alone, so that u is not spent on how a sequence looks.
    components : int, optional
        Images are modelled by this many principal components, since on pixels a learned noise
        takes the picture for noise.
    memory : bool
        One frame shows no speed, so an image's filtered state also holds its last move and its
        age. It then has 2 `state_dim` + 1 numbers.
    bilinear : bool
        An image's transition adds a linear map of the state, which the action chooses, as a turn
        does.
    epochs, max_steps : int
        Training ends at the earlier of the two, or when the validation bound stalls.

    Attributes
    ----------
    history_ : DataFrame of the training and validation losses: minus eq. 19 a sequence, in the
        stage "bound".

    Examples
    --------
    >>> from drl.envs import CartPole, Simulator
    >>> data = Simulator(CartPole()).log(100, random_state=0).data
    >>> PaperModel.repaired(max_steps=2).fit(data).confounder_posterior(data).shape
    (100, 2)
    """

    network_: PaperDynamics

    def __init__(
        self,
        *,
        state_dim: int | None = 16,
        confounder_dim: int = 2,
        architecture: Literal["lean", "paper"] = "lean",
        hidden: int = 64,
        n_samples: int = 50,
        binned: bool = False,
        categorical: bool = False,
        tables: bool = False,
        warm_start: bool = False,
        filtered: bool = False,
        residual: bool = False,
        blind_decoder: bool = False,
        components: int | None = None,
        memory: bool = False,
        bilinear: bool = False,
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
        self.binned = binned
        self.categorical = categorical
        self.tables = tables
        self.warm_start = warm_start
        self.filtered = filtered
        self.residual = residual
        self.blind_decoder = blind_decoder
        self.components = components
        self.memory = memory
        self.bilinear = bilinear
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
        """The model of the paper's Tables 1 and 2, with these `changes` to its parameters."""
        preset: dict[str, Any] = {
            "architecture": "paper",
            "state_dim": 50,
            "confounder_dim": 2,
            "n_samples": 200,
            "epochs": 400,
            "max_steps": None,
            "batch_size": 128,
            "learning_rate": 1e-4,
        }
        return cls(**preset | changes)

    @classmethod
    def repaired(cls, **changes: Any) -> Self:
        """The model with every switch on. `confounder_dim=0` is its twin without u."""
        preset: dict[str, Any] = {
            **dict.fromkeys(_SWITCHES, True),
            "state_dim": None,
            "components": 64,
            "max_steps": 1500,
            "batch_size": 256,
            "learning_rate": 0.01,
        }
        return cls(**preset | changes)

    def fit(
        self,
        data: Trajectories | TableLike,
        y: ColumnLike = None,
        action: ColumnLike = None,
        episode: ColumnLike = None,
        step: ColumnLike = None,
        terminal: ColumnLike = None,
    ) -> Self:
        """Maximise the evidence lower bound with its auxiliary terms (eq. 19). The log comes as for
        `DeconfoundingModel.fit`."""
        data = self._read(data, y, action=action, episode=episode, step=step, terminal=terminal)
        layout, draws = Layout.of(data), Draws(self.random_state, self.device)
        self._check(data)
        warn_of_oddities(data, learns_endings=False)
        network = self._untrained(layout, draws).to(self.device)
        network.fit_scales(data, draws)
        trainer = Trainer(len(data), self.validation_fraction, draws, progress=self.progress)
        encode = _encoder_of_sequences(network, data)
        if self.warm_start and isinstance(network, CategoricalDynamics):
            network.start_from_actions(encode(trainer.training[:_WARM_START_SEQUENCES]), draws)

        def loss(sequences: Tensor) -> Tensor:
            # Validation reuses its noise, so that its losses differ by the weights alone.
            noise = draws if network.training else Draws(0, self.device)
            bound, auxiliary = network.bound(Batch.of(encode(sequences)), noise)
            return -(bound + auxiliary).mean()

        steps = self.epochs * math.ceil(len(trainer.training) / self.batch_size)
        steps = min(steps, self.max_steps or steps)
        trainer.train(
            "bound",
            network,
            loss,
            steps=steps,
            batch_size=self.batch_size,
            learning_rate=self.learning_rate,
            anneal=self.architecture == "lean",
            # The states' gradients grow as they sharpen, and clipping would then freeze the tables.
            unclipped=[p for name, p in network.named_parameters() if name.endswith(".table")],
        )
        self.network_ = network

        sample = data[trainer.training[:_START_SEQUENCES].cpu().numpy()]
        network.keep_starts(torch.as_tensor(self.row_states(sample), device=self.device), draws)
        if network.forecast_errors is not None:
            sequences = trainer.training[:FORECAST_SEQUENCES]
            lengths = data.lengths[sequences.cpu().numpy()]
            network.fit_forecast_errors((encode(sequences[b]) for b in blocks(lengths)), draws)
        if network.observations.projects and self.blind_decoder:
            effort = steps / _FULL_EFFORT_STEPS
            fit_pixel_decoder(network, data, encode=encode, trainer=trainer, effort=effort)
        self.history_ = pd.DataFrame(trainer.history)
        return self

    def lower_bound(self, data: Trajectories, random_state: int | None = None) -> Array:
        """(n,): one draw of each sequence's evidence lower bound (eq. 13), on the scales that the
        networks see."""
        draws = Draws(random_state, self._fitted().device)
        return self._by_block(data, lambda log, _: self.network_.bound(Batch.of(log), draws)[0])

    def _summarise(self, posterior: Array) -> Array:
        """A categorical u's probabilities; or a Gaussian's means, without its scales."""
        return posterior if self.categorical else posterior[:, : posterior.shape[1] // 2]

    def _untrained(self, layout: Layout, draws: Draws) -> PaperDynamics:
        """The networks that the parameters ask for, with random weights."""
        default_dim = _IMAGE_STATE_DIM if layout.images else ObservationCoder(layout).size + 1
        switches = {field.name: getattr(self, field.name) for field in fields(Repairs)}
        kind = CategoricalDynamics if self.categorical and self.confounder_dim else PaperDynamics
        return kind(
            layout,
            state_dim=self.state_dim or default_dim,
            confounder_dim=self.confounder_dim,
            n_samples=self.n_samples,
            paper_architecture=self.architecture == "paper",
            hidden=self.hidden,
            repairs=Repairs(**switches),
            draws=draws,
        )

    def _check(self, data: Trajectories) -> None:
        """Refuse bad settings, and a log that is too small."""
        require_counts(hidden=self.hidden, n_samples=self.n_samples, epochs=self.epochs)
        optional = {name: getattr(self, name) for name in ("state_dim", "components", "max_steps")}
        require_counts(**{name: size for name, size in optional.items() if size is not None})
        require_counts(least=0, confounder_dim=self.confounder_dim)
        require_counts(least=2, batch_size=self.batch_size)
        require_choice("architecture", self.architecture, ["lean", "paper"])
        for name in _SWITCHES:
            require_choice(name, getattr(self, name), [True, False])
        for name, prerequisites in _PREREQUISITES.items():
            for needed in prerequisites:
                if getattr(self, name) and not getattr(self, needed):
                    raise ValueError(f"{name} needs {needed}: set {name}=False, or {needed}=True.")
        usable = int((data.lengths >= 2).sum())
        if usable < 10:
            raise ValueError(
                f"Learning a transition takes at least 10 sequences of 2 or more steps, and "
                f"usually thousands; this log has {usable}."
            )

    def _describe(self) -> dict[str, Any]:
        return {
            "layout": asdict(self.network_.layout),
            "pixel_decoder": self.network_.observations.pixel_decoder is not None,
        }

    def _restore(
        self, fitted: dict[str, Any], tensors: dict[str, Tensor], device: str
    ) -> PaperDynamics:
        self.device = device
        draws = Draws(0)  # for first weights, which the stored ones replace
        network = self._untrained(Layout.restore(fitted["layout"]), draws)
        if fitted["pixel_decoder"]:
            network.observations.pixel_decoder = network.observations.new_pixel_decoder(draws)
        return network


def _encoder_of_sequences(
    network: PaperDynamics, data: Trajectories
) -> Callable[[Tensor], EncodedLog]:
    """A function from the indices of some sequences of `data` to those sequences, encoded.

    Raw pixels as floats may not fit in memory, so those are encoded anew for each batch.
    """
    if network.layout.images and not network.observations.projects:
        return lambda sequences: network.encode(data[sequences.cpu().numpy()])
    return network.encode(data).__getitem__
