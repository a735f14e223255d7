"""Stage 1: a filter for the state and its transition. It sees no reward and no confounder."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from drl.models.images.forecast_errors import Surprises
from drl.networks import Bilinear, Draws, Scaler, Shortcut, masked_mean, mlp, normal

_GAINS = 3
_LOOK_AHEAD = 3
_CODE_WEIGHT = 0.2
_SEEN_WEIGHT = 2.0  # of a picture from its own code; with less, codes drop what comes unforeseen
SHORT_CODE = 8
"""Numbers enough for a few moving parts; spare ones slow an agent."""
_LONG_CODE = 32  # for richer pictures, such as handwriting; further numbers fill with noise
_CODE_SHARE = 0.6  # of the variance; the encoder's curves catch more than components do
_CALM = 0.4  # of a surprise: enough to make an agent careful, and too little to topple it
_SMALLEST_NOISE = 1e-3
STILL = 1e-4
"""The `change` of a column that never moves."""


def code_size_for(components: Tensor) -> int:
    """A short code if that many principal components, of (rows, ·), hold `_CODE_SHARE` of the
    pictures' variance. The weakest one stands for the noise, which does not count."""
    variances = components.var(0).sort(descending=True).values
    signal = variances - variances[-1]
    simple = signal[:SHORT_CODE].sum() >= _CODE_SHARE * signal.sum()
    return SHORT_CODE if simple else min(_LONG_CODE, len(variances))


class StateFilter(nn.Module):
    """q(z_t | z_{t−1}, a_{t−1}, x_t) and p(z_t | z_{t−1}, a_{t−1}), as predictor and corrector.

    Each observation has a *code*: a vector is its own, so no column that may have driven the
    actions is lost, and an image gets a learned one. Without `memory` the state is the code.
    With it the state is (level, trend, age): the transition predicts the level and the trend,
    and the next code corrects both in proportion to its surprise. The gains depend on the age
    alone, which stops at `_GAINS` − 1. So a filter that was trained on five steps stays
    stationary over hundreds, and imagined states are distributed as filtered ones.

    A `linear` code starts as the image's leading components, and an action moves it by a linear
    map. The networks then learn only what that misses.
    """

    change: Tensor

    def __init__(
        self,
        n_features: int,
        n_actions: int,
        code_size: int | None,
        memory: bool,
        hidden: int,
        longest: int,
        draws: Draws,
        linear: bool = False,
    ) -> None:
        super().__init__()
        self.learned, self.memory = code_size is not None, memory
        self.width = width = code_size or n_features
        self.size = 2 * width + 1 if memory else width
        self.oldest = max(0, min(_GAINS, longest - 2) - 1)
        sizes, coder = [n_features, 2 * hidden, hidden, width], Shortcut if linear else mlp
        self.encoder = coder(sizes, draws) if self.learned else nn.Identity()
        self.decoder = coder(sizes[::-1], draws) if self.learned else nn.Identity()
        self.bilinear = Bilinear(width, n_actions, width, draws) if linear else None
        inputs = self.size + n_actions
        self.drift = mlp([inputs, hidden, hidden, 2 * width if memory else width], draws, 0.1)
        self.spread = mlp([inputs, hidden // 2, width], draws, 0.1)
        seen = torch.arange(2.0, _GAINS + 2)[:, None].repeat(1, width)
        # These start as the gains of a straight line fitted through the codes seen so far.
        self.level_gain = nn.Parameter(2 * (2 * seen - 1) / (seen * (seen + 1)))
        self.trend_gain = nn.Parameter(6 / (seen * (seen + 1)))
        self.register_buffer("change", torch.full((width,), 0.3))  # a code's usual move a step
        self.scaler = Scaler(self.size)
        self.surprises: Surprises | None = None
        """For images, these stand in for Gaussian noise. Files of version 1 have none."""

    def first(self, code: Tensor) -> Tensor:
        """The state after one observation."""
        return nn.functional.pad(code, (0, self.size - self.width))

    def predict(self, state: Tensor, action: Tensor) -> Tensor:
        """The mean of the next state, at the old age."""
        step = self.drift(torch.cat([state, action], -1))
        if self.bilinear is not None:
            moved = self.bilinear(state[..., : self.width], action)
            step = step + nn.functional.pad(moved, (step.shape[-1] - self.width, 0))
        if not self.memory:
            return state + self.change * step
        level, trend, age = state.split([self.width, self.width, 1], -1)
        turn, shift = step.chunk(2, -1)
        trend = trend + turn
        return torch.cat([level + self.change * (trend + shift), trend, age], -1)

    def correct(self, predicted: Tensor, code: Tensor) -> Tensor:
        """The next state, once its code is known."""
        if not self.memory:
            return code
        level, trend, age = predicted.split([self.width, self.width, 1], -1)
        age = age.detach()
        which = ((age * _GAINS).round() == torch.arange(_GAINS, device=age.device)).float()
        surprise = code - level
        level = level + which @ self.level_gain * surprise if self.learned else code
        trend = trend + which @ self.trend_gain * surprise / self.change
        return torch.cat([level, trend, (age + 1 / _GAINS).clamp(max=self.oldest / _GAINS)], -1)

    def noise(self, state: Tensor, action: Tensor) -> Tensor:
        """The standard deviation of the next code."""
        log_scale = self.spread(torch.cat([state, action], -1)).clamp(max=3)
        return self.change * (log_scale.exp() + _SMALLEST_NOISE)

    def surprise(self, state: Tensor, action: Tensor, later: Tensor) -> tuple[Tensor, ...]:
        """The forecast code, its age, and its error given the `later` features."""
        forecast = self.predict(state, action)[..., : self.width]
        return forecast.clone(), self._age(state), self.encoder(later) - forecast

    def imagine(
        self,
        state: Tensor,
        action: Tensor,
        draws: Draws | None,
        levels: dict[int, Tensor],
        calm: bool = False,
    ) -> Tensor:
        """Draw the next state (its mean without `draws`), within the logged range.

        A column that never moved in the log stays put. A drawn one with `levels` takes the nearest.
        An image's surprises are mostly pixel noise, which later frames take back. Imagined ones
        last, and over a long episode shove harder than the world does, unless they are `calm`.
        """
        predicted = self.predict(state, action)
        code = predicted[..., : self.width]
        if draws is not None and self.surprises is not None:
            code = self.surprises.follow(code, self._age(state), draws, _CALM if calm else 1.0)
        elif draws is not None:
            code = code + self.noise(state, action) * draws.normal(*code.shape)
            for column, values in levels.items():
                values = values.to(code.device)
                code[..., column] = values[(code[..., column, None] - values).abs().argmin(-1)]
        code = torch.where(self.change > STILL, code, state[..., : self.width])
        return self.scaler.clamp(self.correct(predicted, code))

    def decode(self, state: Tensor) -> Tensor:
        """The features of the observation that a state stands for."""
        return self.decoder(state[..., : self.width])

    def forward(self, codes: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The states, (n, T, size), and the predictions of states 2 to T."""
        if not self.memory or codes.shape[1] == 1:
            states = self.first(codes)
            return states, self.predict(states[:, :-1], actions[:, :-1])
        path, predictions = [self.first(codes[:, 0])], []
        for code, action in zip(codes.unbind(1)[1:], actions.unbind(1), strict=False):
            predictions.append(self.predict(path[-1], action))
            path.append(self.correct(predictions[-1], code))
        return torch.stack(path, 1), torch.stack(predictions, 1)

    def copy_loss(self, features: Tensor, actions: Tensor, mask: Tensor) -> Tensor:
        """For images: the error of the pictures decoded from their own codes."""
        codes = self.encoder(features)
        error = masked_mean((self.decoder(codes) - features).square().sum(-1), mask)
        return error + 0.1 * (codes[mask].var(0) + 1e-6).log().square().mean()

    def code_loss(self, features: Tensor, actions: Tensor, mask: Tensor) -> Tensor:
        """For images: the error of the pictures decoded from codes, and from predicted states.

        Predictions must also match the later codes, which keeps pixel noise out of the codes.
        """
        codes = self.encoder(features)
        frames, known, real, predicted = [features], [codes], [mask], [codes]
        for first, ahead in self._look_ahead(self(codes, actions)[1], actions):
            predicted.append(ahead[..., : self.width])
            for parts in (frames, known, real):
                parts.append(parts[0][:, first:])
        truth, target, guess = (torch.cat(parts, 1) for parts in (frames, known, predicted))
        weights = [part / part.sum().clamp(min=1) for part in real]
        weights[0] = _SEEN_WEIGHT * weights[0]
        variance = codes[mask].var(0) + 1e-6
        errors = nn.functional.mse_loss(self.decoder(guess), truth, reduction="none").sum(-1)
        errors = errors + (guess - target).square() @ (_CODE_WEIGHT / variance)
        return (errors * torch.cat(weights, 1)).sum() + 0.1 * variance.log().square().mean()

    def transition_loss(self, codes: Tensor, actions: Tensor, mask: Tensor) -> Tensor:
        """The error of the predicted codes, and for vectors the likelihood of their noise."""
        states, predictions = self(codes, actions)
        total = codes.new_zeros(())
        if not self.learned:
            surprise = (codes[:, 1:] - predictions[..., : self.width]).detach()
            noise = self.noise(states[:, :-1].detach(), actions[:, :-1])
            total = 0.1 * masked_mean(-normal(0.0, noise).log_prob(surprise).mean(-1), mask[:, 1:])
        # On a log scale, each column counts by its relative error, however easy it is. With a
        # memory so does each step, since the first ones are the hardest.
        axes = (0,) if self.memory else (0, 1)
        for first, predicted in self._look_ahead(predictions, actions):
            real = mask[:, first:, None]
            errors = ((codes[:, first:] - predicted[..., : self.width]) / self.change * real) ** 2
            counts = real.sum(axes)
            logs = (errors.sum(axes) / counts.clamp(min=1) + _SMALLEST_NOISE).log()
            total = total + masked_mean(logs, counts.expand_as(logs))
        return total

    def _age(self, state: Tensor) -> Tensor:
        """(..., 1): the corrections so far, as far as they count."""
        return (state[..., -1:].detach() * _GAINS * self.memory).round()

    def _look_ahead(self, predicted: Tensor, actions: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Predictions 1 to `_LOOK_AHEAD` steps on, each with the first step that it predicts.

        An action may move a picture by less than a pixel a step; further on, its effect shows.
        One frame shows no motion, so the longer predictions start from the second.
        """
        yield 1, predicted
        predicted = predicted[:, 1:]
        for first in range(3, min(_LOOK_AHEAD + 2, actions.shape[1]) if self.memory else 0):
            predicted = self.predict(predicted[:, :-1], actions[:, first - 1 : -1])
            yield first, predicted
