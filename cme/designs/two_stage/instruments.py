"""What does a treatment do, when something hidden drives it, but so does something harmless?"""

from __future__ import annotations

from dataclasses import replace
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator

from cme.checks.bounds import impossible
from cme.checks.tails import heavy_tail
from cme.data.columns import ColumnLike, Label
from cme.data.given import Given
from cme.data.log import Log, Seed
from cme.data.roles import RoleColumn, encoded
from cme.data.table import TableLike
from cme.designs.two_stage import strength
from cme.designs.two_stage.agreement import agreement, disagreement, shared_shocks
from cme.designs.two_stage.answers import TwoStageAnswers, log_checks
from cme.designs.two_stage.compliers import Encouragement
from cme.designs.two_stage.dose_support import DoseSupport
from cme.designs.two_stage.estimator import DeconfoundedEffect
from cme.designs.two_stage.local_strength import instrument_weak_in_places
from cme.designs.two_stage.model import TwoStageModel
from cme.designs.two_stage.one_step import adjusted_arms
from cme.designs.two_stage.roles import CheckedRoles, check_roles
from cme.errors import Argument, InputError
from cme.features.two_stage.stages import Part
from cme.kernels import Kernel
from cme.nuisance.settings import Settings
from cme.results.diagnostics import Diagnostics
from cme.results.estimate import Estimate
from cme.results.instruments import Agreement, Compliers

_EXCLUSION = (
    "No data can check that the instrument is as good as random among rows of like context, that "
    "it moves the outcome only through the treatment, or that "
)
COMPLIERS = _EXCLUSION + "it pushes no one the opposite way."
EVERYONE = _EXCLUSION + "the hidden cause adds to the outcome without changing the effect."


class InstrumentalEffect(DeconfoundedEffect):
    """The effect of a treatment whose confounder is hidden, from an instrument: something that
    moves the treatment, and the outcome only through it.

    With one yes/no instrument, `effect_` is the effect on those whom it moves, with an interval
    that holds however weak it is. Otherwise it is the effect on everyone, from a two-stage kernel
    model. A treatment of numbers is a dose if it has more than two values.

    Args:
        random_state: Fixes every draw.
        control: The level to compare against; by default as in `TreatmentEffect`.
        outcome_model: For a yes/no instrument. As in `PolicyEvaluator`, like those that follow.

    Attributes:
        strength_: The F statistic of the instrument's effect on the treatment, given the context.
        compliers_: With a yes/no instrument and treatment: their share, and how they differ.
        intention_to_treat_: With a yes/no instrument: its own effect on the outcome.
        agreement_: With spare instruments: the test that they agree.
        treatments_: The sorted levels. Each of these is None where it does not apply.

    Examples:
        >>> from evaluation.simulated.hidden_causes import encouragement
        >>> log = encouragement(1000, seed=0)
        >>> model = InstrumentalEffect(random_state=0, outcome_model="kernel")
        >>> model = model.fit(log.X, log.y, treatment=log.treatment, instrument=log.instrument)
        >>> low, high = model.effect_.interval()
        >>> low < 1 < high, round(model.compliers_.share.value, 1)
        (True, 0.5)
    """

    compliers_: Compliers | None
    intention_to_treat_: Estimate | None
    agreement_: Agreement | None

    def __init__(
        self,
        random_state: Seed = None,
        control: Label = None,
        outcome_model: str | BaseEstimator = "auto",
        greater_is_better: bool = True,
        device: str | None = None,
        memory_limit: int | str | None = None,
        kernel: Kernel | None = None,
        missing_outcome: str = "refuse",
    ) -> None:
        self.random_state = random_state
        self.control = control
        self.outcome_model = outcome_model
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
        instrument: TableLike = None,
        groups: ColumnLike = None,
        sample_weight: ColumnLike = None,
    ) -> Self:
        """`instrument` is one column or several, of numbers or labels. `X` holds what was known
        before it, and may be None. The rest are as in `PolicyEvaluator.fit`."""
        settings = Settings.of(self, X)
        given = Given(
            y,
            treatment,
            groups=groups,
            sample_weight=sample_weight,
            role="treatment",
            missing_outcome=self.missing_outcome,
        )
        checked = check_roles(
            X, given, {"instrument": instrument}, seed=settings.seed, compact=settings.is_learned
        )
        return self._fit_checked(checked, settings)

    def _identify(self, checked: CheckedRoles, settings: Settings) -> None:
        log, treatment, (columns,) = checked
        if (
            len(columns) == 1
            and len(columns[0].scale) < len(treatment.scale)
            and columns[0].is_binary
        ):
            problem = " has two values, which can part only two levels of "
            advice = ". Add instruments, merge levels or, if they are amounts, pass numbers."
            raise InputError(Argument("instrument"), problem, treatment.name, advice)
        self.compliers_ = self.intention_to_treat_ = self.agreement_ = None

        # A yes/no instrument gives the Wald ratio. All else needs the two stages, as does a curve.
        checks = None
        if len(columns) == 1 and columns[0].is_binary:
            checks = self._fit_ratio(log, treatment, columns[0], settings)
        if checks is None or not treatment.is_binary:
            self._fit_two_stages(
                log, treatment, instruments=columns, settings=settings, checks=checks
            )

    def _fit_ratio(
        self, log: Log, treatment: RoleColumn, instrument: RoleColumn, settings: Settings
    ) -> Diagnostics:
        """Sets the effect on compliers, from the instrument's effects. It gives the checks."""
        taken = treatment.values
        if treatment.is_binary:
            taken = taken != treatment.find([self.control_], "control")[0]
        offer = Encouragement.fit(log, instrument, taken.astype(float), settings)
        self.strength_, greater_is_better = offer.strength, settings.greater_is_better
        overlap = replace(offer.overlap, assumption=COMPLIERS)
        overlap = overlap.with_findings(heavy_tail(log.y[:, 0], offer.outcome))
        checks = overlap.with_findings(strength.weak_instrument(self.strength_))
        if treatment.is_binary and checks.reliable:
            ratio = float(offer.outcome.mean / offer.uptake.mean)
            checks = checks.with_findings(impossible(ratio, self._bounds, is_effect=True))
        name = (
            "effect on compliers" if treatment.is_binary else "effect of one unit, on those moved"
        )
        self._effect = offer.effect(checks, name, greater_is_better)
        self.compliers_ = offer.compliers(checks) if treatment.is_binary else None
        self.intention_to_treat_ = Estimate.of(
            offer.outcome, overlap, offer.name, greater_is_better, baseline=offer.baseline_outcome
        )
        return checks

    def _fit_two_stages(
        self,
        log: Log,
        treatment: RoleColumn,
        instruments: list[RoleColumn],
        settings: Settings,
        checks: Diagnostics | None,
    ) -> None:
        """Fits the two-stage model. `checks` are those of a yes/no instrument, if there is one."""
        t = encoded([treatment])
        support = None
        if treatment.levels is None:
            support = DoseSupport.of(log, treatment.values, settings.seed)
        probed = np.hstack([t, support.passed(treatment.values)]) if support else t
        z = encoded(instruments)
        model = TwoStageModel.fit(log, settings, treatment=t, instrument=z, probed=probed)
        of_treatment = strength.worst_predicted(model, model.partialled.of(slice(t.shape[1])))
        of_probes = model.partialled.of(slice(t.shape[1], None))
        if checks is None:
            self.strength_ = strength.first_stage_f(model, of_treatment)
            self.agreement_ = agreement(model)
            problems = strength.fixed_by_context(model, Part.INSTRUMENT, "instrument")
            problems += strength.weak_instrument(self.strength_)
            problems += disagreement(self.agreement_) or shared_shocks(model, z)
            checks = log_checks(log, problems, EVERYONE)
        if checks.reliable:
            checks = checks.with_findings(instrument_weak_in_places(model, of_treatment))
        support = support.by_instrument(model, of_probes) if support else None
        checks = replace(checks, assumption=EVERYONE)
        arms = [] if support else adjusted_arms(log, treatment, settings)
        self._answers = TwoStageAnswers(
            model,
            treatment,
            settings,
            checks,
            bounds=self._bounds,
            dose_support=support,
            overlap=[arm.diagnostics for arm in arms],
        )
