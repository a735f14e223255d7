"""All that is known of the file formats of earlier releases. Only `drl.storage` calls it.

Version 3 could save again what it had loaded from version 1, and then left out what version 1 had
lacked. So each step here looks at what a file holds, and not at its version.
"""

from __future__ import annotations

import re
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from drl.context import columns_behind

RELEASED_VERSIONS = (1, 3)
FIRST_WITH_CHECKSUM = 3

# A tensor's name is its path of attributes. These patterns, in turn, give the paths of today.
_RENAMED = {
    r"(?<=members\.\d\.)course": "outcome_network",
    r"(?<=members\.\d\.)actor": "behaviour_network",
    r"(?<=members\.\d\.)opening": "prior_network",
    r"(?<=members\.\d\.)links": "state_links",
    r"(?<=_network\.)inner": "hidden_biases",
    r"(?<=_network\.)outer": "output_biases",
    r"(?<=_network\.)direct": "shared_weights",
    r"(?<=_network\.)deviations": "stratum_weights",
    r"(?<=_network\.)slopes": "extra_weights",
    r"course": "mixture_transition",
    r"scale(?=\.)": "reward_bins",
    r"kept_beliefs": "beliefs_at_starts",
    r"tilt": "state_effect",
    r"(?<=filter\.)change": "usual_change",
    r"(?<=filter\.)spread": "log_noise",
    r"curved": "nonlinear",
    r"straight": "skip",
    r"painter\.levels": "painter.extremes",
    r"painter": "pixel_decoder",
    r"surprises": "forecast_errors",
    r"reach": "extents",
    r"swells": "variance_lines",
    r"minors": "minor_axes",
    r"noise": "u_points",
    r"corrector": "z_encoder",
}
_FIXED_REFERENCE = "fixed_reference_logits"


def upgrade(header: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Bring a file of a released version up to date: its `header` in place, and its tensors as
    the result."""
    tensors = {_renamed(name): tensor for name, tensor in tensors.items()}
    if header["kind"] != "ActorCritic":
        _upgrade_model(header, tensors, prefix="")
        return tensors
    fitted = header["fitted"]
    _upgrade_model(fitted["model"], tensors, prefix="model.")
    barred = tensors.pop("barred", torch.tensor(False))  # a Gaussian policy barred no action
    if fitted.get("value_scale") is None:
        fitted["value_scale"] = [0.0, 0.0]  # never used: see `Version1Policy.value`
        tensors[_FIXED_REFERENCE] = torch.where(barred, -1e9, 0.0)
    return tensors


def as_trained(network: nn.Module, tensors: dict[str, Tensor]) -> nn.Module:
    """A loaded network, wrapped if its file shows it to be a policy from version 1."""
    if _FIXED_REFERENCE in tensors:
        return Version1Policy(network, tensors[_FIXED_REFERENCE])
    return network


class Version1Policy(nn.Module):
    """Stands in for a `drl.agent.policies.PolicyNetwork` that was trained under version 1.

    Such a policy barred the same actions in every state, so it takes fixed reference logits in
    place of those that the model gives. The scale of its critic was not stored.
    """

    def __init__(self, policy: Any, reference_logits: Tensor) -> None:
        super().__init__()
        self.policy = policy
        self.reference_logits = nn.Buffer(reference_logits)

    def choose(self, inputs: Tensor, reference: Tensor, draws: Any) -> Tensor:
        return self.policy.choose(inputs, self.reference_logits, draws)

    def probabilities(self, inputs: Tensor, reference: Tensor) -> Tensor:
        return self.policy.probabilities(inputs, self.reference_logits)

    def action(self, choice: Tensor, coder: Any) -> Tensor:
        return self.policy.action(choice, coder)

    def value(self, inputs: Tensor) -> Tensor:
        raise ValueError("This agent's file is of version 1, without values. Train it again.")

    def state_dict(self) -> dict[str, Tensor]:  # type: ignore[override]
        """The policy's tensors, and the one by which `as_trained` knows it once saved again."""
        return self.policy.state_dict() | {_FIXED_REFERENCE: self.reference_logits}


def _renamed(name: str) -> str:
    """Today's name for a tensor of a released version."""
    for pattern, new in _RENAMED.items():
        name = re.sub(rf"\b{pattern}\b", new, name)
    return name


def _upgrade_model(header: dict[str, Any], tensors: dict[str, Tensor], prefix: str) -> None:
    """Complete a model's header in place. The names of its tensors begin with `prefix`."""

    def holds(part: str) -> bool:
        """Whether the model has any tensor under the attribute path `part`."""
        return any(name.startswith(f"{prefix}{part}.") for name in tensors)

    fitted = header["fitted"]
    _upgrade_layout(fitted["layout"], means=tensors[f"{prefix}observations.scaler.mean"])
    fitted["pixel_decoder"] = holds("observations.pixel_decoder")
    if header["kind"] == "PaperModel":
        return

    code_size, memory, longest = fitted["filter"]
    fitted["filter"] = {
        "code_size": code_size,
        "memory": memory,
        "longest": longest,
        "linear": holds("filter.bilinear"),
    }
    fitted["forecast_errors"] = holds("filter.forecast_errors")
    fitted["mixture_transition"] = fitted.pop("course", None)
    for key in ("ensemble", "mixture_transition"):
        if ensemble := fitted.setdefault(key, None):
            ensemble["influence"] = ensemble.pop("reach")
    fitted.setdefault("fingerprint", [])
    fitted["diagnostics"].setdefault("trials", [])
    fitted["diagnostics"].setdefault("moves", [])


def _upgrade_layout(layout: dict[str, Any], means: Tensor) -> None:
    """Complete a `Layout`'s fields in place. Version 1 knew a table only by the names of its
    features, and had no gaps in its logs: a later gap takes the column's mean."""
    if not layout.get("table"):
        layout["table"] = [asdict(column) for column in columns_behind(layout["columns"] or [])]
    layout.setdefault("gaps", [])
    if layout.get("typical") is None:
        is_vector = len(layout["observation_shape"]) == 1
        layout["typical"] = means.tolist() if is_vector else []
