"""The one gradient loop by which every part of a model is fitted."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from drl.draws import Draws

Loss = Callable[[Tensor], Tensor]
"""From the indices of a batch of sequences to their mean loss."""

_VALIDATIONS = 20  # in one training: more find the best weights sooner, and cost passes
_PATIENCE = 5  # validations without progress, after which training winds down
_COOL_DOWN = 0.8  # the share of the schedule after which its steps are small
_WARM_UP = 20  # steps before Adam's moments can be trusted with the full rate
_VALIDATION_BATCHES = 16  # caps the cost of a validation on a large log


def steps_with_progress(steps: int, description: str, progress: bool) -> Iterable[int]:
    """`range(steps)`, under a progress bar on standard error if `progress`."""
    if not progress:
        return range(steps)
    return track(range(steps), description, console=Console(stderr=True), transient=True)


def require_finite(loss: Tensor, where: str) -> None:
    """Stop at a loss that is NaN or infinite, before it spoils the weights."""
    if not torch.isfinite(loss):
        raise FloatingPointError(
            f"The loss of {where} became {loss.item()}: the optimisation diverged. Lower "
            "learning_rate, and look for extreme values in the data."
        )


@dataclass
class Trainer:
    """Splits the sequences once, then trains one network after another on the same split.

    Attributes:
        training, validation: The indices of the sequences on each side of the split.
        history: A row for each validation: the stage, the step and both losses.
    """

    n_sequences: int
    validation_fraction: float
    draws: Draws
    progress: bool = False
    history: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not 0 < self.validation_fraction < 1:
            raise ValueError("validation_fraction must lie strictly between 0 and 1.")
        order = torch.as_tensor(self.draws.numpy.permutation(self.n_sequences))
        n_held = round(self.validation_fraction * len(order))
        n_held = min(max(2, n_held), len(order) - 2)
        self.validation, self.training = order.to(self.draws.device).tensor_split([n_held])

    def train(
        self,
        stage: str,
        network: nn.Module,
        loss: Loss,
        *,
        steps: int,
        batch_size: int,
        learning_rate: float,
        anneal: bool = True,
        weight_decay: float = 0.0,
        validations: int = _VALIDATIONS,
        unclipped: Iterable[Tensor] = (),
    ) -> None:
        """Minimise `loss` by Adam, and leave `network` frozen at its best validation loss.

        Args:
            stage: Names this training in the history and in errors.
            network: Holds the parameters that are trained.
            loss: Is given the indices of `batch_size` training sequences, drawn with replacement.
            steps: The most gradient steps.
            anneal: The rate falls along a cosine. Once the validation loss has stalled, training
                returns to the best weights and skips to the small steps at the schedule's end.
                Without it the rate is constant, and a stall ends the training.
            validations: How often the validation loss is measured.
            unclipped: Parameters whose gradients are left out when the gradient's norm is clipped.
        """
        network.train().requires_grad_(True)
        optimiser = torch.optim.AdamW(
            network.parameters(), learning_rate, weight_decay=weight_decay, fused=True
        )
        exempt = set(unclipped)
        clipped = [weights for weights in network.parameters() if weights not in exempt]
        skipped = 0

        def relative_rate(taken: int) -> float:
            if not anneal:
                return 1.0
            cosine = (1 + math.cos(math.pi * (taken + skipped) / steps)) / 2
            return min(1, (taken + 1) / _WARM_UP) * cosine

        schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, relative_rate)
        between_validations = max(10, steps // validations)
        best_loss, best_weights = math.inf, {}
        stalled = 0
        training_losses = []
        for step in steps_with_progress(steps, f"Fitting the {stage}", self.progress):
            if stalled >= _PATIENCE and step < _COOL_DOWN * steps:
                skipped += 1
                continue
            if step:
                schedule.step()
            batch = self.training[self.draws.integers(len(self.training), batch_size)]
            batch_loss = loss(batch)
            require_finite(batch_loss, f"the {stage} at step {step}")
            optimiser.zero_grad()
            batch_loss.backward()
            nn.utils.clip_grad_norm_(clipped, max_norm=10.0, foreach=True)
            optimiser.step()
            training_losses.append(batch_loss.item())

            steps_left = steps - 1 - step
            if steps_left % between_validations:
                continue
            network.eval()
            validation_loss = self._validation_loss(stage, loss, batch_size)
            self.history.append(
                {
                    "stage": stage,
                    "step": step + 1,
                    "training": sum(training_losses) / len(training_losses),
                    "validation": validation_loss,
                }
            )
            training_losses = []
            stalled += 1
            if validation_loss < best_loss:
                best_loss, best_weights = validation_loss, copy.deepcopy(network.state_dict())
                stalled = 0
            elif stalled == _PATIENCE:
                network.load_state_dict(best_weights)
                if not anneal:
                    break
            network.train()
        network.load_state_dict(best_weights)
        network.eval().requires_grad_(False).zero_grad()

    @torch.no_grad()
    def _validation_loss(self, stage: str, loss: Loss, batch_size: int) -> float:
        """The mean loss of the validation sequences, or of the first ones if they are many."""
        held = self.validation[: _VALIDATION_BATCHES * batch_size]
        totals = [loss(batch) * len(batch) for batch in held.split(4 * batch_size)]
        total = torch.stack(totals).sum()
        require_finite(total, f"the {stage} on the validation split")
        return total.item() / len(held)
