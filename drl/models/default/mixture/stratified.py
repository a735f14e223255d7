"""A network with outputs for each stratum."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from drl.draws import Draws
from drl.networks import mlp

_STRATUM_RATE = 0.5  # the state mostly moves all strata alike, so their own slopes learn slowly


class StratifiedNetwork(nn.Module):
    """A network with outputs for each stratum u, which share most of their weights:

        yᵤ = rest(SiLU(first(x) + hidden_biasesᵤ)) + x (shared_weights + rate · stratum_weightsᵤ)
             + output_biasesᵤ.

    One extra input may differ between the strata. It is added to both biases, by `extra_weights`.
    """

    def __init__(
        self, *, inputs: int, outputs: int, n_strata: int, hidden: int, draws: Draws
    ) -> None:
        super().__init__()
        self.first = draws.layer(nn.Linear, inputs, hidden)
        self.rest = mlp([hidden, hidden, outputs], draws, last_scale=0.0)
        self.shared_weights = nn.Parameter(torch.zeros(inputs, outputs))
        self.hidden_biases = nn.Parameter(torch.zeros(n_strata, hidden))
        self.output_biases = nn.Parameter(torch.zeros(n_strata, outputs))
        self.stratum_weights = nn.Parameter(torch.zeros(inputs, n_strata * outputs))
        self.extra_weights = nn.Parameter(torch.zeros(hidden + outputs))

    def forward(
        self, inputs: Tensor, *, extra: Tensor | None = None, stratum: Tensor | None = None
    ) -> Tensor:
        """From (n, inputs), and an (n, strata, 1) `extra` input, to (n, strata, outputs).

        With an (n, strata) one-hot `stratum`, each row gets only its own: the axis has length 1.
        """
        n_strata, n_outputs = self.output_biases.shape
        weights = self.stratum_weights.unflatten(1, (n_strata, n_outputs))
        weights = self.shared_weights[:, None].add(weights, alpha=_STRATUM_RATE)
        hidden = self.first(inputs)
        if stratum is None:
            hidden = hidden[:, None] + self.hidden_biases
            linear = self.output_biases.flatten().addmm(inputs, weights.flatten(1))
        else:
            hidden = hidden.addmm(stratum, self.hidden_biases)[:, None]
            own_inputs = (inputs[..., None] * stratum[:, None]).flatten(1)
            linear = (stratum @ self.output_biases).addmm(own_inputs, weights.flatten(0, 1))
        linear = linear.unflatten(1, (-1, n_outputs))
        if extra is not None:
            to_hidden, to_outputs = self.extra_weights.split([hidden.shape[-1], n_outputs])
            hidden, linear = hidden.addcmul(extra, to_hidden), linear.addcmul(extra, to_outputs)
        return self.rest(nn.functional.silu(hidden)) + linear

    def add_linear(
        self, output: int, *, leading_slopes: Tensor, last_slopes_by_stratum: Tensor
    ) -> None:
        """Add to one `output` a linear function: of the leading inputs, with (k,) slopes for all
        strata, and of the last inputs, with (m, strata) slopes."""
        self.shared_weights[: len(leading_slopes), output] += leading_slopes
        by_stratum = self.stratum_weights.unflatten(1, self.output_biases.shape)
        last = slice(-len(last_slopes_by_stratum), None)
        by_stratum[last, :, output] += last_slopes_by_stratum / _STRATUM_RATE
