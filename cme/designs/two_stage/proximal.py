"""What does a treatment do, when its confounder is hidden but was measured twice, with noise?"""

from __future__ import annotations

from dataclasses import replace
from math import inf
from typing import Self

from cme.data.columns import ColumnLike, Label
from cme.data.given import Given
from cme.data.log import Seed
from cme.data.roles import encoded
from cme.data.table import TableLike
from cme.designs.two_stage import strength
from cme.designs.two_stage.answers import TwoStageAnswers, log_checks
from cme.designs.two_stage.dose_support import DoseSupport
from cme.designs.two_stage.estimator import DeconfoundedEffect
from cme.designs.two_stage.local_strength import proxies_weak_in_places
from cme.designs.two_stage.model import TwoStageModel
from cme.designs.two_stage.one_step import adjusted_arms
from cme.designs.two_stage.roles import CheckedRoles, check_roles
from cme.errors import Argument, InputError
from cme.features.two_stage.stages import Part
from cme.kernels import Kernel
from cme.nuisance.settings import Settings

ASSUMPTION = (
    "No data can check that the treatment proxy has no effect of its own on the outcome, that "
    "neither it nor the treatment moves the outcome proxy, or that both proxies reflect every "
    "hidden cause."
)


class ProximalEffect(DeconfoundedEffect):
    """The effect of a treatment whose confounder is hidden, from two kinds of proxy for it.

    A treatment proxy may move the treatment, but not the outcome. An outcome proxy may move the
    outcome, but is moved by neither the treatment nor the treatment proxy. A treatment of numbers
    is a dose if it has more than two values.

    Args:
        random_state: Fixes every draw.
        control: The level to compare against; by default as in `TreatmentEffect`.
        greater_is_better: As in `PolicyEvaluator`, like the arguments that follow.

    Attributes:
        strength_: The F statistic of what the treatment proxy says about the outcome proxy, given
            the context and the treatment.
        residuals_: (n,): the outcome less the bridge function's held-out prediction.
        treatments_: The sorted levels, or None for doses.

    Examples:
        >>> from evaluation.simulated.hidden_causes import two_proxies
        >>> log = two_proxies(1000, seed=0)
        >>> model = ProximalEffect(random_state=0)
        >>> model = model.fit(log.X, log.y, log.treatment, log.treatment_proxy, log.outcome_proxy)
        >>> low, high = model.effect_.interval()
        >>> low < 1 < high
        True
    """

    def __init__(
        self,
        random_state: Seed = None,
        control: Label = None,
        greater_is_better: bool = True,
        device: str | None = None,
        memory_limit: int | str | None = None,
        kernel: Kernel | None = None,
        missing_outcome: str = "refuse",
    ) -> None:
        self.random_state = random_state
        self.control = control
        self.greater_is_better = greater_is_better
        self.device = device
        self.memory_limit = memory_limit
        self.kernel = kernel
        self.missing_outcome = missing_outcome

    def fit(
        self,
        X: TableLike,
        y: ColumnLike,
        treatment: ColumnLike = None,
        treatment_proxy: TableLike = None,
        outcome_proxy: TableLike = None,
        groups: ColumnLike = None,
        sample_weight: ColumnLike = None,
    ) -> Self:
        """Each proxy is one column or several, of numbers or labels. `X` may be None. The rest are
        as in `PolicyEvaluator.fit`."""
        proxies = {"treatment_proxy": treatment_proxy, "outcome_proxy": outcome_proxy}
        if (treatment_proxy is None) != (outcome_proxy is None):
            has, lacks = map(Argument, sorted(proxies, key=lambda role: proxies[role] is None))
            advice = ": one noisy measure cannot remove a hidden cause. Give one of each kind."
            raise InputError(lacks, " is needed beside ", has, advice)
        settings = Settings.of(self, X)
        given = Given(
            y,
            treatment,
            groups=groups,
            sample_weight=sample_weight,
            role="treatment",
            missing_outcome=self.missing_outcome,
        )
        checked = check_roles(X, given, proxies, seed=settings.seed, compact=settings.is_learned)
        return self._fit_checked(checked, settings)

    def _identify(self, checked: CheckedRoles, settings: Settings) -> None:
        log, treatment, (treatment_proxies, outcome_proxies) = checked

        # The bridge h(context, treatment, outcome proxy), with the treatment proxy as instrument.
        t = encoded([treatment])
        measured = encoded(outcome_proxies)
        model = TwoStageModel.fit(
            log,
            settings,
            treatment=t,
            instrument=encoded(treatment_proxies),
            outcome_proxy=measured,
            probed=measured,
        )

        self.residuals_ = model.scale * model.residuals

        # The proxies must say something about each other, and the treatments must overlap.
        parts = model.partialled
        self.strength_ = strength.first_stage_f(model, parts)
        problems = strength.weak_proxies(self.strength_) or proxies_weak_in_places(model, parts)
        problems += strength.fixed_by_context(model, Part.TREATMENT, "treatment")
        further = inf if problems else strength.further_strength(model, parts, measured, t)
        checks = log_checks(log, problems + strength.faint_cause(further), ASSUMPTION)
        answers = TwoStageAnswers(model, treatment, settings, checks, bounds=self._bounds)
        if treatment.levels is None:
            support = DoseSupport.of(log, treatment.values, settings.seed)
            self._answers = replace(answers, dose_support=support)
        else:
            overlap = [arm.diagnostics for arm in adjusted_arms(log, treatment, settings)]
            self._answers = replace(answers, overlap=overlap)
