"""Trains a `PixelDecoder` without a clean frame.

A forecast knows nothing of the next frame's noise. So the image that best predicts the noisy frame
from its forecast also best predicts the clean one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from drl.models.dynamics import Dynamics
from drl.models.images.pixel_decoder import PixelDecoder
from drl.models.inputs.steps import EncodedLog, blocks
from drl.training import Trainer
from drl.trajectories import Trajectories

_TRAINING_FRAMES = 200_000  # with far fewer, the detail is the frames' own noise
_STEPS = 450
_PIXELS_A_BATCH = 200_000
_SLACK = 1.01  # a frame's own state copies a little of its noise, which flatters the linear image


class DecoderExamples(NamedTuple):
    """Pairs of an input and a target.

    Attributes:
        components: (n, components) what the model makes of a frame.
        rows: (n,) the row of the log that holds that frame.
    """

    components: Tensor
    rows: Tensor


def fit_pixel_decoder(
    network: Dynamics,
    data: Trajectories,
    *,
    encode: Callable[[Tensor], EncodedLog],
    trainer: Trainer,
    effort: float,
) -> None:
    """Train a pixel decoder, and give it to `network` if it beats the linear image.

    On held-out frames it must do better from forecasts. It must also do no worse from the frames'
    own states, since it may have learned to leave out whatever forecasts cannot foresee.

    Args:
        network: A fitted model of images, whose `decode` ignores the confounder.
        data: The log that it was fitted to.
        encode: From the indices of some sequences of `data` to those sequences, encoded.
        trainer: Gives the split of the sequences, and the history.
        effort: Below 1, scales the number of gradient steps.
    """
    coder, draws = network.observations, trainer.draws

    def examples(sequences: Tensor, *, most: int, forecast: bool) -> DecoderExamples:
        """About `most` frames from the second step on. The components are those of the forecast
        from the step before, or else of the frame's own state."""
        first_rows = sequences.new_tensor(data.first)[sequences]
        lengths = sequences.new_tensor(data.lengths)[sequences]
        components, rows = [], []
        for block in blocks(lengths[lengths.cumsum(0) - lengths < most]):
            log = encode(sequences[block])
            index, states = log.index, network.infer_states(log)
            if forecast:
                next_states = network.next_state(states, log.actions, draws=None)
            else:
                next_states = states.roll(-1, 0)
            next_rows = first_rows[block][index.owner] + index.position + 1
            components.append(network.decode(next_states, states[:, :0])[index.followed])
            rows.append(next_rows[index.followed])
        return DecoderExamples(torch.cat(components), torch.cat(rows))

    def error(given: DecoderExamples, decoder: PixelDecoder | None) -> Tensor:
        """The mean squared error of a pixel, by `decoder` or else by the linear image."""
        linear = coder.linear_pixels(given.components)
        guess = linear.clamp(0, 1) if decoder is None else decoder(given.components, linear)
        frames = data.rows.observations[given.rows.cpu().numpy()]
        return nn.functional.mse_loss(guess, coder.pixels(frames))

    components, rows = examples(trainer.training, most=_TRAINING_FRAMES, forecast=True)
    if len(rows) < 10:
        return
    batch_size = max(16, min(256, _PIXELS_A_BATCH // len(coder.mean)))
    decoder = coder.new_pixel_decoder(draws).to(draws.device)
    decoder.start_from(coder.linear_pixels(components[:batch_size]))
    frame_trainer = Trainer(
        n_sequences=len(rows),  # it splits and batches frames, not sequences
        validation_fraction=0.05,
        draws=draws,
        progress=trainer.progress,
        history=trainer.history,
    )
    frame_trainer.train(
        "pixel decoder",
        decoder,
        lambda batch: error(DecoderExamples(components[batch], rows[batch]), decoder),
        steps=max(1, round(_STEPS * min(effort, 1) * min(1, len(rows) / 100_000) ** 0.5)),
        batch_size=batch_size,
        learning_rate=0.01,
        validations=3,
    )

    forecasts = examples(trainer.validation, most=8 * batch_size, forecast=True)
    own_states = examples(trainer.validation, most=8 * batch_size, forecast=False)
    helps_forecasts = error(forecasts, decoder) < error(forecasts, None)
    keeps_reconstructions = error(own_states, decoder) < _SLACK * error(own_states, None)
    if helps_forecasts and keeps_reconstructions:
        coder.pixel_decoder = decoder
