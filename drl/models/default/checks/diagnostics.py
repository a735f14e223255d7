"""Whether the strata were found, and whether the log contradicts the model's assumptions."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from cme.findings import Finding
from drl.models.default.selection import Gain

TEST_LEVEL = 1e-3
"""Of each test of a model. Several run on every fit, and a false alarm discredits them all."""
STRATA_ONLY = (
    "Strata stand only for what lasts for several steps and shows in an episode. Other hidden "
    "confounding is not checked."
)
"""What no log can check of an answer that is adjusted for strata."""
_IDENTIFIED = 3  # standard errors of held-out gain
_LEAST_SEPARATION = 0.05


class _Assumption(NamedTuple):
    """The smallest departure from an assumption that is worth a warning, and that warning."""

    tolerance: float
    warning: str


_ASSUMPTIONS = {
    "action_carry_over": _Assumption(
        0.03,
        "An action depends on the one just before it more than on earlier ones. Sequences that "
        "simply stay on an action look like strata, so the adjustment may be spurious. The likely "
        "cause is a logger with a habit: add the previous action to the context, and fit again.",
    ),
    "reward_feedback": _Assumption(
        0.002,
        "A reward predicts the next action more than the strata explain. The likely cause is a "
        "logger that responds to outcomes. If it does, add both the previous reward and the "
        "previous action to the context. If it cannot have, add neither: the hidden trait is then "
        "finer than the strata, and a log with more or longer episodes would show it.",
    ),
    "within_sequences": _Assumption(
        0.0003,
        "A change of action within a sequence moves the reward otherwise than the strata imply, as "
        "when the confounder has more grades than there are strata. The do-reward is moved by that "
        "gap and a contrast's interval widened by it, but scores of rollouts keep the bias. Try "
        "more strata.",
    ),
    "first_state": _Assumption(
        0.01,
        "The strata differ in their first state. The do-reward averages over the same strata in "
        "every state, so it may be off; consider fitting such groups apart.",
    ),
    "transitions": _Assumption(
        0.01,
        "The strata differ in how their states move. Transitions are not adjusted for them, so "
        "rollouts and agents may be misled.",
    ),
    "length": _Assumption(
        0.02,
        "Short sequences take other actions than long ones, as when one stratum drops out early. "
        "The strata and their rewards may be far off. Cut all sequences to their first few steps.",
    ),
    "unmarked_endings": _Assumption(
        0.002,
        "Which step is an episode's last depends on the action or the reward, so the episodes seem "
        "to end rather than to be cut off. Returns and agents ignore that until the terminal "
        "column is named.",
    ),
    "left_over": _Assumption(
        0.001,
        "Within a stratum, an episode's earlier actions still predict its outcomes, or its earlier "
        "outcomes its actions. The likely cause is a hidden trait that is finer than the strata, "
        "so that some bias is left: fit more strata. If actions have lasting effects, add what "
        "they build up, such as the doses so far, to the context.",
    ),
    "delayed_effect": _Assumption(
        0.001,
        "An action predicts the outcome of the step after its own. The likely cause is an "
        "effect that neither the context nor the strata show. Add the previous action, or a "
        "measure of what it changes, to the context.",
    ),
}


class AssumptionWarning(UserWarning):
    """The log does not support the model's adjustment for the confounder."""


@dataclass(frozen=True)
class AssumptionTest:
    """A test of the assumption `name`: the size of the departure from it, and its p-value."""

    name: str
    effect: float
    pvalue: float

    @property
    def tolerance(self) -> float:
        """The smallest departure that matters."""
        return _ASSUMPTIONS[self.name].tolerance

    @property
    def verdict(self) -> Literal["holds", "slight", "broken"]:
        """Whether the departure is within chance, significant but small, or large too."""
        if self.pvalue >= TEST_LEVEL:
            return "holds"
        return "slight" if abs(self.effect) < self.tolerance else "broken"

    @property
    def passed(self) -> bool:
        """False if the departure is both significant and large enough to matter."""
        return self.verdict != "broken"


@dataclass(frozen=True)
class ModelDiagnostics:
    """What the log says of a `DeconfoundingModel`. Passing does not prove the assumptions."""

    n_strata: int
    """The number of values that the confounder takes."""
    gain: float
    """How far the strata raise a held-out sequence's log-likelihood above a single stratum's."""
    gain_stderr: float
    """The standard error of `gain`."""
    separation: float
    """The share of the stratum's variance that a sequence reveals, from 0 to 1. With more than
    two strata, it is that of the distinction which is revealed least; or most, if they switch."""
    checks: tuple[AssumptionTest, ...]
    """A test of each assumption that the log can show to be broken."""
    trials: tuple[Gain, ...] = ()
    """What the second stratum, the third and so on added, if their number was chosen."""
    moves: tuple[str, ...] = ()
    """Which of "first_state", "transitions" and "endings" the model lets the stratum move."""
    switching: bool = False
    """Whether the stratum changes within a sequence."""

    @classmethod
    def restore(cls, fields: dict[str, Any]) -> ModelDiagnostics:
        """The diagnostics of which `fields` is `dataclasses.asdict`."""
        return replace(
            cls(**fields),
            checks=tuple(AssumptionTest(**check) for check in fields["checks"]),
            trials=tuple(Gain(**trial) for trial in fields["trials"]),
            moves=tuple(fields["moves"]),
        )

    @property
    def unclear(self) -> Finding | None:
        """Why the number of strata is in doubt, if it is."""
        count, opening = self.n_strata, "The number of strata is unclear:"
        if self.trials and self.trials[-1].accepted:
            doubt = f"{opening} each of the {count} that were tried helped, so there may be more."
            return Finding("strata_unclear", doubt, unreliable=False)
        for stratum, trial in enumerate(self.trials, start=2):
            if trial.close_call and stratum >= count:
                doubt = (
                    f"{opening} {stratum} predict held-out episodes better than {stratum - 1} by "
                    f"{trial.score:.1f} standard errors, and the model has {count}. Fit both, and "
                    "compare the answers."
                )
                return Finding("strata_unclear", doubt, unreliable=False)
        return None

    @property
    def distinct(self) -> bool:
        """Whether sequences tell every stratum from the others."""
        return self.n_strata == 1 or self.separation > _LEAST_SEPARATION

    @property
    def identified(self) -> bool:
        """Whether distinct strata predict held-out actions clearly better than the state alone."""
        return self.gain > _IDENTIFIED * self.gain_stderr and self.distinct

    @property
    def warnings(self) -> list[Finding]:
        """What is wrong or in doubt, in words."""
        return self.flaws + ([self.unclear] if self.unclear else [])

    @property
    def flaws(self) -> list[Finding]:
        """The warnings that make an answer unreliable."""
        failed = [
            Finding(check.name, _ASSUMPTIONS[check.name].warning)
            for check in self.checks
            if not check.passed
        ]
        if self.n_strata == 1 or self.identified:
            return failed
        if self.gain > _IDENTIFIED * self.gain_stderr:
            problem = (
                "Some strata take all but the same actions, so their rewards cannot be told apart. "
                "Fit fewer strata."
            )
            return [Finding("strata_alike", problem), *failed]
        problem = (
            "No strata were identified: they do not predict held-out actions clearly better than "
            "the state alone. Either nothing hidden drives the actions, or the log is too small to "
            "show it. The do-reward still adjusts for them; compare it with that of one stratum."
        )
        return [Finding("strata_not_identified", problem), *failed]

    def __str__(self) -> str:
        found = "identified" if self.identified else "not identified"
        strata = "strata that switch" if self.switching else "strata"
        head = (
            f"{self.n_strata} {strata}, {found}: held-out gain {self.gain:.3f} ± "
            f"{self.gain_stderr:.3f} nats a sequence, separation {self.separation:.2f}"
        )
        return "\n".join([head if self.n_strata > 1 else "1 stratum: unadjusted", *self.warnings])
