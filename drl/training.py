"""The one gradient loop that every model stage runs."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from sklearn.utils import check_scalar
from torch import Tensor, nn

from drl.networks import Draws

Loss = Callable[[Tensor], Tensor]

_CHECKS = 20  # validation losses a stage: more find the best weights sooner, and cost passes
_PATIENCE = 5  # checks without progress before training winds down
_COOL_DOWN = 0.8  # where the schedule's small steps begin
_WARM_UP = 20  # steps before Adam's moments can be trusted with the full rate
_VALIDATION_BATCHES = 16  # caps the cost of a check on a large log


def counted(steps: int, description: str, progress: bool) -> Iterable[int]:
    """`range(steps)`, under a progress bar on standard error if asked."""
    if not progress:
        return range(steps)
    return track(range(steps), description, console=Console(stderr=True), transient=True)


def require_counts(least: int = 1, **counts: Any) -> None:
    """Refuse an argument that is not a whole number of at least `least`."""
    for name, count in counts.items():
        check_scalar(count, name, Integral, min_val=least)


def require_choice(name: str, value: Any, *choices: Any) -> None:
    """Refuse an argument that is none of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def require_finite(loss: Tensor, where: str) -> None:
    """Stop at the first loss that is not a number, before it spoils the weights."""
    if not torch.isfinite(loss):
        raise FloatingPointError(
            f"The loss of {where} became {loss.item()}: the optimisation diverged. Lower "
            "learning_rate, and look for extreme values in the data."
        )


@dataclass
class Trainer:
    """Splits the sequences once, then trains one network after another on the same split."""

    n_sequences: int
    validation_fraction: float
    draws: Draws
    progress: bool
    history: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not 0 < self.validation_fraction < 1:
            raise ValueError("validation_fraction must lie strictly between 0 and 1.")
        order = torch.as_tensor(self.draws.numpy.permutation(self.n_sequences))
        held = min(max(2, round(self.validation_fraction * len(order))), len(order) - 2)
        self.validation, self.training = order.to(self.draws.device).tensor_split([held])

    def resampled(self) -> Trainer:
        """A trainer on a bootstrap sample of the training sequences, with a history of its own."""
        other, n = copy.copy(self), len(self.training)
        other.training, other.history = self.training[self.draws.integers(n, n)], []
        return other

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
        checks: int = _CHECKS,
        unclipped: Iterable[Tensor] = (),
    ) -> None:
        """Minimise `loss(indices of sequences)` by Adam; keep the best weights, frozen.

        With `anneal`, the rate falls along a cosine. Once the validation loss has stalled,
        training returns to the best weights and skips to the end of that schedule, where the
        small steps are. The gradients of the `unclipped` parameters do not shrink with the rest.
        """
        network.train().requires_grad_(True)
        optimiser = torch.optim.AdamW(
            network.parameters(), learning_rate, weight_decay=weight_decay, fused=True
        )
        skipped, exempt = 0, set(unclipped)
        clipped = [weights for weights in network.parameters() if weights not in exempt]

        def rate(taken: int) -> float:
            cosine = (1 + math.cos(math.pi * (taken + skipped) / steps)) / 2
            return min(1, (taken + 1) / _WARM_UP) * cosine if anneal else 1.0

        schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, rate)
        held = self.validation[: _VALIDATION_BATCHES * batch_size].split(4 * batch_size)
        best, best_weights, stalled, recent = math.inf, {}, 0, []
        for step in counted(steps, f"Fitting the {stage}", self.progress):
            if stalled >= _PATIENCE and step < _COOL_DOWN * steps:
                skipped += 1
                continue
            if step:
                schedule.step()
            value = loss(self.training[self.draws.integers(len(self.training), batch_size)])
            require_finite(value, f"the {stage} at step {step}")
            optimiser.zero_grad()
            value.backward()
            nn.utils.clip_grad_norm_(clipped, 10.0, foreach=True)
            optimiser.step()
            recent.append(value.item())
            if (steps - 1 - step) % max(10, steps // checks):
                continue
            network.eval()
            with torch.no_grad():
                total = torch.stack([loss(rows) * len(rows) for rows in held]).sum()
            require_finite(total, f"the {stage} on the validation split")
            score = total.item() / sum(map(len, held))
            self.history.append(
                {"stage": stage, "step": step + 1, "training": sum(recent) / len(recent)}
                | {"validation": score}
            )
            recent, stalled = [], stalled + 1
            if score < best:
                best, best_weights, stalled = score, copy.deepcopy(network.state_dict()), 0
            elif stalled == _PATIENCE:
                network.load_state_dict(best_weights)
                if not anneal:
                    break
            network.train()
        network.load_state_dict(best_weights)
        network.eval().requires_grad_(False).zero_grad()
