"""The default model's state and its transition, learned from observations and actions alone."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from drl.draws import Draws
from drl.models.images.forecast_errors import ForecastErrors, LoggedForecasts
from drl.networks import Bilinear, Scaler, SkipMLP, mlp, normal, weighted_mean

SHORT_CODE = 8
"""The size of an image's code that is enough for a few moving parts; spare ones slow an agent."""
NO_CHANGE = 1e-4
"""The `usual_change` of a column that never moves."""
_LONG_CODE = 32  # for richer pictures, such as handwriting; further numbers fill with noise
_SHORT_CODE_SHARE = 0.6  # of the variance; an encoder catches more than as many components do
_AGES = 3  # each has its own gains
_LOOK_AHEAD = 3  # the most steps ahead that training predicts
_CODE_WEIGHT = 0.2  # of a predicted code's error, beside its image's
_OWN_CODE_WEIGHT = 2.0  # of an image from its own code; with less, codes drop what comes unforeseen
_SMALLEST_NOISE = 1e-3


def code_size_for(components: Tensor) -> int:
    """The size of code for images with these (rows, ·) principal components.

    It is short if that many components hold most of the variance above the noise, for which the
    weakest component stands.
    """
    variances = components.var(0).sort(descending=True).values
    signal = variances - variances[-1]
    if signal[:SHORT_CODE].sum() >= _SHORT_CODE_SHARE * signal.sum():
        return SHORT_CODE
    return min(_LONG_CODE, len(variances))


@dataclass(frozen=True)
class FilterShape:
    """The choices that shape a `StateFilter`.

    Attributes:
        code_size: The numbers in an image's code. A vector's code is the vector, whatever this is.
        memory: Whether the state holds more than the present code.
        longest: The steps of the longest logged sequence, beyond which no gain can be learned.
        linear: An image's code starts as its leading principal components, and an action moves it
            by a linear map. The networks then learn only what that misses.
    """

    code_size: int
    memory: bool
    longest: int
    linear: bool


class StateFilter(nn.Module):
    """A predictor, p(zₜ | zₜ₋₁, aₜ₋₁), and a corrector, q(zₜ | zₜ₋₁, aₜ₋₁, xₜ).

    Each observation has a *code* of `width` numbers. A vector is its own code, so that no column
    which may have driven the actions is lost. An image gets a learned one.

    Without memory the state is the code, and predicted = code + usual_change · drift(z, a).

    With memory the state is (level, trend, age), as in Holt's linear smoothing:

        predict:  trend += drift₁(z, a);  level += usual_change · (trend + drift₂(z, a))
        correct:  e = code − level;  level += level_gain · e
                  trend += trend_gain · e / usual_change

    except that a vector's level becomes the code itself. The gains depend only on the age, which
    counts the first few corrections. So a filter that was trained on five steps stays stationary
    over hundreds, and imagined states are distributed as filtered ones.

    Attributes:
        width, size: The numbers in a code, and in a state.
        usual_change: (width,) the root mean square of a code's move in one step.
        scaler: The moments and the range of the logged states.
        forecast_errors: If fitted, draws the noise of the next code in place of a Gaussian.
    """

    def __init__(
        self,
        shape: FilterShape,
        *,
        n_features: int,
        action_size: int,
        images: bool,
        hidden: int,
        draws: Draws,
    ) -> None:
        super().__init__()
        self.shape = shape
        self.images = images
        self.memory = shape.memory
        self.width = width = shape.code_size if images else n_features
        self.size = 2 * width + 1 if self.memory else width
        self.oldest_age = max(0, min(_AGES, shape.longest - 2) - 1)

        sizes = [n_features, 2 * hidden, hidden, width]
        network = SkipMLP if shape.linear else mlp
        self.encoder = network(sizes, draws) if images else nn.Identity()
        self.decoder = network(sizes[::-1], draws) if images else nn.Identity()
        self.bilinear = None
        if shape.linear:
            self.bilinear = Bilinear(
                inputs=width, action_size=action_size, outputs=width, draws=draws
            )
        inputs, outputs = self.size + action_size, 2 * width if self.memory else width
        self.drift = mlp([inputs, hidden, hidden, outputs], draws, last_scale=0.1)
        self.log_noise = mlp([inputs, hidden // 2, width], draws, last_scale=0.1)

        # The gains start as those of a least-squares line through the n codes seen so far.
        n = torch.arange(2.0, _AGES + 2)[:, None].repeat(1, width)
        self.level_gain = nn.Parameter(2 * (2 * n - 1) / (n * (n + 1)))
        self.trend_gain = nn.Parameter(6 / (n * (n + 1)))
        self.usual_change: Tensor = nn.Buffer(torch.full((width,), 0.3))
        self.scaler = Scaler(self.size)
        self.forecast_errors: ForecastErrors | None = None

    def code_of(self, state: Tensor) -> Tensor:
        """(..., size) to (..., width): the code that a state stands for, which is its level."""
        return state[..., : self.width]

    def first(self, code: Tensor) -> Tensor:
        """(..., width) to (..., size): the state after one observation, with no trend or age."""
        return nn.functional.pad(code, (0, self.size - self.width))

    def predict(self, state: Tensor, action: Tensor) -> Tensor:
        """(..., size): the mean of the next state, before its code is seen. The age stays."""
        drift = self.drift(torch.cat([state, action], -1))
        if self.bilinear is not None:
            linear_move = self.bilinear(self.code_of(state), action)
            drift = drift + nn.functional.pad(linear_move, (drift.shape[-1] - self.width, 0))
        if not self.memory:
            return state + self.usual_change * drift
        level, trend, age = state.split([self.width, self.width, 1], -1)
        trend_drift, level_drift = drift.chunk(2, -1)
        trend = trend + trend_drift
        level = level + self.usual_change * (trend + level_drift)
        return torch.cat([level, trend, age], -1)

    def correct(self, predicted: Tensor, code: Tensor) -> Tensor:
        """(..., size): the `predicted` state, corrected by the (..., width) code that came."""
        if not self.memory:
            return code
        level, trend, age = predicted.split([self.width, self.width, 1], -1)
        age = age.detach()  # in steps of 1 / _AGES
        age_indicators = ((age * _AGES).round() == torch.arange(_AGES, device=age.device)).float()
        error = code - level
        level = level + age_indicators @ self.level_gain * error if self.images else code
        trend = trend + age_indicators @ self.trend_gain * error / self.usual_change
        age = (age + 1 / _AGES).clamp(max=self.oldest_age / _AGES)
        return torch.cat([level, trend, age], -1)

    def forward(self, codes: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Filter (n, T, width) codes under (n, T, ·) actions. Gives the (n, T, size) states, and
        the (n, T − 1, size) predictions of all but the first."""
        if not self.memory or codes.shape[1] == 1:
            states = self.first(codes)
            return states, self.predict(states[:, :-1], actions[:, :-1])
        path, predictions = [self.first(codes[:, 0])], []
        for code, action in zip(codes.unbind(1)[1:], actions.unbind(1), strict=False):
            predictions.append(self.predict(path[-1], action))
            path.append(self.correct(predictions[-1], code))
        return torch.stack(path, 1), torch.stack(predictions, 1)

    def noise(self, state: Tensor, action: Tensor) -> Tensor:
        """(..., width): the standard deviation of the next code about its prediction."""
        log_scale = self.log_noise(torch.cat([state, action], -1)).clamp(max=3)
        return self.usual_change * (log_scale.exp() + _SMALLEST_NOISE)

    def logged_forecasts(
        self, state: Tensor, action: Tensor, next_features: Tensor
    ) -> LoggedForecasts:
        """The predicted codes after these logged steps, and their errors."""
        forecasts = self.code_of(self.predict(state, action)).clone()
        errors = self.encoder(next_features) - forecasts
        return LoggedForecasts(forecasts, self._age(state), errors)

    def next_state(
        self,
        state: Tensor,
        action: Tensor,
        draws: Draws | None,
        *,
        round_to: dict[int, Tensor],
        error_scale: float = 1.0,
    ) -> Tensor:
        """(..., size): a draw of the next state, or its mean without `draws`.

        It stays within the logged range, and a column that never moved in the log stays put.

        Args:
            round_to: For some columns of the code, the values that a Gaussian draw is rounded to.
            error_scale: Scales a draw from `forecast_errors`.
        """
        predicted = self.predict(state, action)
        code = self.code_of(predicted)
        if draws is not None and self.forecast_errors is not None:
            code = self.forecast_errors.draw(code, self._age(state), draws, error_scale=error_scale)
        elif draws is not None:
            code = code + self.noise(state, action) * draws.normal(code.shape)
            for column, values in round_to.items():
                values = values.to(code.device)
                code[..., column] = values[(code[..., column, None] - values).abs().argmin(-1)]
        code = torch.where(self.usual_change > NO_CHANGE, code, self.code_of(state))
        return self.scaler.clamp(self.correct(predicted, code))

    # Each loss takes (n, T, ·) windows of sequences, and the (n, T) mask of their real steps.

    def reconstruction_loss(self, features: Tensor, actions: Tensor, mask: Tensor) -> Tensor:
        """For images: ‖decoder(encoder(x)) − x‖², plus a pull of each code's variance towards 1."""
        codes = self.encoder(features)
        error = weighted_mean((self.decoder(codes) - features).square().sum(-1), mask)
        return error + _variance_penalty(codes[mask].var(0) + 1e-6)

    def code_loss(self, features: Tensor, actions: Tensor, mask: Tensor) -> Tensor:
        """For images: the squared error of the images that are decoded from their own codes, and
        from the predictions of one to `_LOOK_AHEAD` steps before.

        The predictions must also match the codes, which keeps pixel noise out of the codes.
        """
        codes = self.encoder(features)
        _, predictions = self(codes, actions)
        # The images' own codes, then each horizon's predictions, side by side along the steps.
        guesses, true_codes, true_features, masks = [codes], [codes], [features], [mask]
        for first, predicted in self._look_ahead(predictions, actions):
            guesses.append(self.code_of(predicted))
            true_features.append(features[:, first:])
            true_codes.append(codes[:, first:])
            masks.append(mask[:, first:])
        images, targets = torch.cat(true_features, 1), torch.cat(true_codes, 1)
        guess = torch.cat(guesses, 1)
        weights = [part / part.sum().clamp(min=1) for part in masks]
        weights[0] = _OWN_CODE_WEIGHT * weights[0]

        variance = codes[mask].var(0) + 1e-6
        image_errors = nn.functional.mse_loss(self.decoder(guess), images, reduction="none").sum(-1)
        errors = image_errors + (guess - targets).square() @ (_CODE_WEIGHT / variance)
        return (errors * torch.cat(weights, 1)).sum() + _variance_penalty(variance)

    def transition_loss(self, codes: Tensor, actions: Tensor, mask: Tensor) -> Tensor:
        """The mean log of the predicted codes' squared errors, summed over the horizons. For
        vectors it adds the Gaussian negative log-likelihood of the errors, which trains `noise`."""
        states, predictions = self(codes, actions)
        loss = codes.new_zeros(())
        if not self.images:
            errors = (codes[:, 1:] - self.code_of(predictions)).detach()
            noise = self.noise(states[:, :-1].detach(), actions[:, :-1])
            loss = 0.1 * weighted_mean(-normal(0.0, noise).log_prob(errors).mean(-1), mask[:, 1:])
        # On a log scale, each column counts by its relative error, however easy it is. With a
        # memory so does each step, since the first ones are the hardest.
        axes = (0,) if self.memory else (0, 1)
        for first, predicted in self._look_ahead(predictions, actions):
            real = mask[:, first:, None]
            squares = ((codes[:, first:] - self.code_of(predicted)) / self.usual_change * real) ** 2
            counts = real.sum(axes)
            log_errors = (squares.sum(axes) / counts.clamp(min=1) + _SMALLEST_NOISE).log()
            loss = loss + weighted_mean(log_errors, counts.expand_as(log_errors))
        return loss

    def _age(self, state: Tensor) -> Tensor:
        """(..., 1): the corrections so far, up to `oldest_age`; 0 without a memory."""
        return (state[..., -1:].detach() * _AGES * self.memory).round()

    def _look_ahead(self, predictions: Tensor, actions: Tensor) -> Iterator[tuple[int, Tensor]]:
        """The one-step `predictions`, then with a memory those of 2 to `_LOOK_AHEAD` steps. Each
        comes after the index of the first step that it predicts.

        An action may move a picture by less than a pixel a step; further on, its effect shows.
        One frame shows no motion, so the longer predictions start from the second.
        """
        yield 1, predictions
        if not self.memory:
            return
        predictions = predictions[:, 1:]
        for first in range(3, min(_LOOK_AHEAD + 2, actions.shape[1])):
            predictions = self.predict(predictions[:, :-1], actions[:, first - 1 : -1])
            yield first, predictions


def _variance_penalty(variances: Tensor) -> Tensor:
    """0.1 · mean(log² variance), which fixes the scale of a learned code."""
    return 0.1 * variances.log().square().mean()
