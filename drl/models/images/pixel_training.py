"""Trains a `Painter` without a clean frame.

A forecast knows nothing of the next frame's noise. So the best picture of the noisy frame, given
its forecast, is the best picture of the clean one.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from drl.models.dynamics import Dynamics
from drl.models.images.pixel_decoder import Painter
from drl.models.inputs.steps import CodedLog, blocks
from drl.training import Trainer
from drl.trajectories import Trajectories

_ROWS = 200_000  # with far fewer, the detail is the frames' own noise
_STEPS = 450
_PIXELS = 200_000  # in a batch
_SLACK = 1.01  # a frame's own state copies a little of its noise, which flatters the components


def fit_painter(
    network: Dynamics,
    data: Trajectories,
    pick: Callable[[Tensor], CodedLog],
    trainer: Trainer,
    effort: float,
) -> None:
    """Give the network a painter, if that draws held-out frames better than the components do.

    It must do so from forecasts, and no worse from the frames' own states: what forecasts cannot
    foresee, it may have learned to leave out.

    `pick` codes sequences of `data`. The network's decoder must ignore the confounder.
    """
    coder, draws = network.observations, trainer.draws
    features, rows = _decoded(network, data, pick, trainer.training, _ROWS)
    if len(rows) < 10:
        return
    painter = Painter(coder.size, len(coder.mean), draws).to(draws.device)
    batch = max(16, min(256, _PIXELS // len(coder.mean)))
    painter.start_from(coder.blurred(features[:batch]))

    def error(features: Tensor, rows: Tensor, painted: bool = True) -> Tensor:
        frames, blurred = data.rows.observations[rows.cpu().numpy()], coder.blurred(features)
        guess = painter(features, blurred) if painted else blurred.clamp(0, 1)
        return nn.functional.mse_loss(guess, coder.pixels(frames))

    def loss(chosen: Tensor) -> Tensor:
        return error(features[chosen], rows[chosen])

    own = Trainer(len(rows), 0.05, draws, trainer.progress, trainer.history)
    steps = max(1, round(_STEPS * min(effort, 1) * min(1, len(rows) / 100_000) ** 0.5))
    own.train("painter", painter, loss, steps=steps, batch_size=batch, learning_rate=0.01, checks=3)
    held = _decoded(network, data, pick, trainer.validation, 8 * batch)
    own_states = _decoded(network, data, pick, trainer.validation, 8 * batch, ahead=False)
    if error(*held) < error(*held, False) and error(*own_states) < _SLACK * error(
        *own_states, False
    ):
        coder.painter = painter


def _decoded(
    network: Dynamics,
    data: Trajectories,
    pick: Callable[[Tensor], CodedLog],
    sequences: Tensor,
    most: int,
    ahead: bool = True,
) -> tuple[Tensor, Tensor]:
    """The components of about `most` later rows of the sequences, and those rows. They are decoded
    from a forecast if `ahead`, and otherwise from the row's own state."""
    first, lengths = (sequences.new_tensor(part)[sequences] for part in (data.first, data.lengths))
    features, rows = [], []
    for block in blocks(lengths[lengths.cumsum(0) - lengths < most]):
        steps = pick(sequences[block])
        index, states = steps.index, network.infer(steps)
        states = network.imagine(states, steps.actions, None) if ahead else states.roll(-1, 0)
        features.append(network.decode(states, states[:, :0])[index.followed])
        rows.append((first[block][index.owner] + index.position + 1)[index.followed])
    return torch.cat(features), torch.cat(rows)
