"""What does a treatment do, to the mean and to the whole distribution?"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from cme.actions import Discrete
from cme.checks.assignment import depends_on_label
from cme.data.columns import ColumnLike, Label
from cme.data.given import Given
from cme.data.log import Seed
from cme.data.subgroups import Subgroups, by_column
from cme.data.table import TableLike
from cme.designs.one_step.personal import PersonalModels
from cme.designs.one_step.quantiles import quantile_table
from cme.errors import Argument, InputError, as_attribute
from cme.estimation import distributions
from cme.estimation.analysis import difference, estimate
from cme.estimation.arms import Arms, Estimand, check_estimand
from cme.estimation.balance import balance_between
from cme.estimation.encoding import check_log
from cme.estimation.fitting import Outcomes, best_model
from cme.estimation.levels import Pair, TreatmentLevels
from cme.estimation.scorecard import metrics
from cme.findings import Finding, announce
from cme.kernels import Kernel
from cme.learning.personal.anyone import changes_anyone
from cme.learning.personal.pair import PersonalEffects
from cme.learning.personal.qini import priorities
from cme.learning.personal.quantiles import ArmDistribution
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.settings import Settings
from cme.results.display import check_level
from cme.results.distribution import OutcomeDistribution
from cme.results.estimate import Estimate, Estimates
from cme.results.heterogeneity import AnyoneTest, Heterogeneity
from cme.results.ranking import QiniCurve
from cme.results.scorecard import Ratios, Scorecard
from cme.results.two_sample import TestResult


class TreatmentEffect(BaseEstimator):
    """Effects of a discrete treatment, adjusted for the context.

    The methods take `treatment` and `control` to pick any pair of levels. With two levels, both
    may be left out. They take `outcome` to pick a column of y, if it has several.

    Args:
        estimand: "ate" averages over everyone, "att" over those who got the treatment, and "atc"
            over the controls. "overlap" weighs each row by e (1 − e), so that it speaks for those
            who could have had either, and can be answered where overlap is poor.
        control: The level to compare against; by default one that is named as a control, such as
            "placebo", "no mail" or "old", or else the first, sorted, that has none such as "new".
        random_state: Fixes every draw.
        outcome_model: As in `PolicyEvaluator`, like the arguments that follow.

    Attributes:
        treatments_: The sorted levels.
        control_: The control level.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> frail = rng.normal(size=400)
        >>> treated = frail + rng.logistic(size=400) > 0  # the drug adds 1, and goes to the frail
        >>> y = treated - 2 * frail + 0.1 * rng.normal(size=400)
        >>> effect = TreatmentEffect(outcome_model="kernel", random_state=0).fit(frail, y, treated)
        >>> print(f"{y[treated].mean() - y[~treated].mean():.1f}, {effect.effect_.value:.1f}")
        -0.9, 1.0
    """

    def __init__(
        self,
        estimand: str = "ate",
        control: Label = None,
        random_state: Seed = None,
        outcome_model: str | BaseEstimator = "auto",
        greater_is_better: bool = True,
        device: str | None = None,
        memory_limit: int | str | None = None,
        kernel: Kernel | None = None,
        missing_outcome: str = "refuse",
        outcome_kernel: Kernel | None = None,
    ) -> None:
        self.estimand = estimand
        self.control = control
        self.random_state = random_state
        self.outcome_model = outcome_model
        self.greater_is_better = greater_is_better
        self.device = device
        self.memory_limit = memory_limit
        self.kernel = kernel
        self.missing_outcome = missing_outcome
        self.outcome_kernel = outcome_kernel

    def fit(
        self,
        X: TableLike,
        y: ColumnLike,
        treatment: ColumnLike = None,
        propensity: ColumnLike = None,
        groups: ColumnLike = None,
        sample_weight: ColumnLike = None,
        randomized: bool = False,
        time: ColumnLike = None,
        counts: ColumnLike = None,
        allowed: TableLike = None,
    ) -> Self:
        """Learn from a study. The arguments that are not listed are as in `PolicyEvaluator.fit`.

        Args:
            treatment: (n,) levels. Of several columns, each combination is a level, named like
                "email=1, sms=0" or (1, 0).
            propensity: The probability of the level that each row *received*, so 1 − e(x) for a
                control.
            allowed: A column for each level, true where it was open to the row. An effect is then
                averaged over the rows to which both its levels were open.
        """
        check_estimand(self.estimand)
        if treatment is None:
            raise InputError(Argument("treatment"), " is missing: give the level of each row.")
        settings = Settings.of(self, X)
        given = Given(
            y=y,
            action=treatment,
            role="treatment",
            propensity=propensity,
            groups=groups,
            randomized=randomized,
            sample_weight=sample_weight,
            missing_outcome=self.missing_outcome,
            time=time,
            counts=counts,
            allowed=allowed,
        )
        # Step 1: check and encode the log.
        logs = check_log(
            X, given, seed=settings.seed, action_type="discrete", compact=settings.is_learned
        )
        # Steps 2 to 4: the features, the outcome model and the propensities.
        nuisances = best_model(logs, settings)

        assert isinstance(nuisances.space, Discrete)
        levels = TreatmentLevels.of(
            nuisances.log, nuisances.space, treatment=treatment, control=self.control
        )
        if nuisances.space.n_cells == 2:
            levels.pair()  # refuses an arm that is too small, now and not at the first question
        elif self.estimand != "ate" and any(c is not None for c in (propensity, time, allowed)):
            raise InputError(
                f"With several treatments, the estimand {self.estimand!r} cannot use a time, open "
                "actions, or one propensity a row. Use ",
                Argument("estimand", "ate"),
                ", or keep the rows of two levels.",
            )
        announce(levels.control_findings, stacklevel=2)

        self.outcomes_ = Outcomes(nuisances)
        self.treatments_ = nuisances.space.levels
        self.control_ = levels.name(levels.control)
        self.estimand_ = self.estimand
        self.n_features_in_ = len(nuisances.log.encoder.columns)
        self._levels = levels
        self._estimand = Estimand(self.estimand, levels)
        self._assignment_findings: list[Finding] = []  # `check_assignment` adds to them
        self._models = PersonalModels()
        return self

    def _pair(self, treatment: Label, control: Label) -> Pair:
        """The codes of the two levels that a question names."""
        check_is_fitted(self)
        return self._levels.pair(treatment, control)

    def _arms(self, treatment: Label, control: Label, outcome: Label) -> Arms:
        """Steps 5 to 8: the mean outcome under each of two levels, with its scores and checks."""
        return self._arms_of(self._nuisances(outcome), self._pair(treatment, control))

    def _arms_of(self, nuisances: Nuisances, pair: Pair) -> Arms:
        """With whatever `check_assignment` has found, so that every answer inherits it."""
        arms = self._estimand.arms(nuisances, pair)
        return Arms._make(arm.with_findings(self._assignment_findings) for arm in arms)

    def _nuisances(self, outcome: Label) -> Nuisances:
        """The fit to one column of y."""
        check_is_fitted(self)
        return self.outcomes_[outcome]

    # Average effects

    def effect(
        self, treatment: Label = None, control: Label = None, outcome: Label = None
    ) -> Estimate:
        """The average effect of one level against another."""
        arms = self._arms(treatment, control, outcome)
        name = " − ".join(str(self._levels.name(code)) for code in self._pair(treatment, control))
        # Step 9: the mean of the difference in scores, and its interval.
        effect = difference(arms.treated, arms.control, name)
        return self._with_findings(effect, control=control)

    def _with_findings(
        self, effect: Estimate, findings: Sequence[Finding] = (), *, control: Label
    ) -> Estimate:
        """The effect with more `findings`. It also gets any doubt about a `control` that the
        question left out and, where overlap fails, the advice to try another estimand."""
        if control is None:
            effect = effect.with_findings(self._levels.control_findings)
        return effect.with_findings([*self._estimand.alternatives(effect.diagnostics), *findings])

    def ratio(
        self,
        kind: str = "risk",
        treatment: Label = None,
        control: Label = None,
        outcome: Label = None,
    ) -> Estimate:
        """The ratio of the two arms' means or, with "odds", of their odds, for a yes/no outcome.

        These are the population's odds, not those within a context, as a logistic regression gives.
        """
        if kind not in ("risk", "odds"):
            raise InputError(Argument("kind"), f" must be 'risk' or 'odds', not {kind!r}.")
        numerator, denominator = self.arms(treatment, control, outcome).values()
        if kind == "odds":
            numerator = numerator.odds()
            denominator = denominator.odds()
        name = f"{numerator.name} / {denominator.name}"
        if kind == "odds" or numerator.bounds == (0, 1):
            name = f"{kind} ratio, {name}"
        ratio = replace(numerator / denominator, name=name)
        return self._with_findings(ratio, control=control)

    @property
    def effect_(self) -> Estimate:
        """The average effect, for two levels and one outcome."""
        check_is_fitted(self)
        with as_attribute():
            return self.effect()

    @property
    def effects_(self) -> Estimates:
        """Each level against the control. With several outcomes the keys are (level, column)."""
        check_is_fitted(self)
        levels = [level for level in self.treatments_.tolist() if level != self.control_]
        names = self.outcomes_.first.log.outcome_names
        with as_attribute():
            if len(names) == 1:
                return Estimates({level: self.effect(level) for level in levels})
            return Estimates({(t, n): self.effect(t, outcome=n) for t in levels for n in names})

    def arms(
        self, treatment: Label = None, control: Label = None, outcome: Label = None
    ) -> Estimates:
        """The mean outcome under each of the two levels, on the estimand's population.

        Each has a `distribution`, and an `embedding` that herds samples of all columns of y.
        """
        arms = self._arms(treatment, control, outcome)
        names = map(self._levels.name, self._pair(treatment, control))
        named = zip(names, arms, strict=True)
        return Estimates({name: estimate(arm, str(name)) for name, arm in named})

    def scorecard(
        self,
        treatment: Label = None,
        control: Label = None,
        *,
        ratios: Ratios | None = None,
        minimize: Iterable[Label] | None = None,
    ) -> Scorecard:
        """The effect on every column of y, with each arm's mean and intervals that hold together.

        Args:
            treatment: The level whose effect is wanted. With two levels it may be left out.
            control: The level to compare against, by default `control_`.
            ratios: Ratio metrics, such as `{"per order": ("revenue", "orders")}`.
            minimize: The metrics for which lower is better; it is then higher for the others.
        """
        pair = self._pair(treatment, control)
        everyone = np.ones_like(self.outcomes_.first.outcome.seen)
        arms_of = partial(self._estimand.arms_within, pair=pair, rows=everyone)
        effects = metrics(self.outcomes_, arms_of)
        for name, effect in effects.items():
            change = self._with_findings(effect.change, self._assignment_findings, control=control)
            effects[name] = effect._replace(change=change)
        return Scorecard.of(effects, ratios, minimize)

    # How alike the arms are

    def balance(
        self, treatment: Label = None, control: Label = None, outcome: Label = None
    ) -> pd.DataFrame:
        """The covariate balance table, with a row for each context column or level.

        It holds each arm's size (`n_treated`), `mean_`, `sd_` and `weighted_` mean, and the
        standardised mean differences between the arms, `smd_before` and `smd_after` weighting.
        """
        arms = self._arms(treatment, control, outcome)
        return balance_between(arms, self._pair(treatment, control))

    def propensities(self, treatment: Label = None, control: Label = None) -> pd.DataFrame:
        """A table of the rows that got either level, indexed by position. It holds each row's `arm`
        and its `propensity` score: the chance of the treatment against the control."""
        pair = self._pair(treatment, control)
        return self._estimand.propensity_table(self.outcomes_.first, pair)

    # Distributions

    def distributions(
        self, treatment: Label = None, control: Label = None, outcome: Label = None
    ) -> dict[Label, OutcomeDistribution]:
        """Both counterfactual distributions, by level, the treatment's first."""
        arms = self._arms(treatment, control, outcome)
        names = map(self._levels.name, self._pair(treatment, control))
        return dict(zip(names, distributions.distributions(arms), strict=True))

    def herd(self, level: Label, n: int, control: Label = None) -> np.ndarray:
        """`n` representative outcomes under a level: (n,), or (n, q) for several columns of y."""
        check_is_fitted(self)
        pair, code = self._levels.pair_with(level, control)
        arms = self._arms_of(self.outcomes_.first, pair)
        arm = arms.treated if code == pair.treated else arms.control
        return np.asarray(distributions.embedding(arm).herd(n))

    def quantile_effects(
        self,
        q: ColumnLike,
        level: float = 0.95,
        treatment: Label = None,
        control: Label = None,
        outcome: Label = None,
    ) -> pd.DataFrame:
        """Differences between the two distributions' quantiles, with bootstrap intervals.

        These are not the quantiles of the individual effects, which no log identifies.
        """
        q = np.atleast_1d(check_level(q, "q"))
        level = float(check_level(level))
        under_treatment, under_control = self.distributions(treatment, control, outcome).values()
        diagnostics = self.effect(treatment, control, outcome).diagnostics
        diagnostics = diagnostics.merged(under_treatment.diagnostics).merged(
            under_control.diagnostics
        )
        return quantile_table(
            under_treatment, under_control, q=q, level=level, diagnostics=diagnostics
        )

    def test(self, treatment: Label = None, control: Label = None) -> TestResult:
        """Do the two counterfactual distributions differ? With several outcomes, the joint ones."""
        pair = self._pair(treatment, control)
        arms = self._arms_of(self.outcomes_.first, pair)
        return distributions.test(arms.treated, arms.control)

    # Subgroups

    def subgroups(
        self, by: ColumnLike, treatment: Label = None, control: Label = None, outcome: Label = None
    ) -> Estimates:
        """The average effect within each level of `by`: a column's name, a list of names, or a
        label for each row. `.simultaneous()` gives intervals that hold for all at once, and
        `.equality()` tests whether they differ. Rows with no label form the subgroup "(missing)".

        The labels must be known before the treatment. Labels made from the outcome, from an
        estimate's `scores` or from `predict` are marked unreliable: use `ranking` for those.
        """
        nuisances = self._nuisances(outcome)
        pair = self._pair(treatment, control)
        subgroups = Subgroups.of(nuisances.log, by)
        findings: list[Finding] = []
        if not subgroups.is_context:
            findings = self._models.check_labels(subgroups, self._estimand.arms(nuisances, pair))
            if not findings:
                self.check_assignment(by)

        effects = Estimates()
        for name, arms in self._estimand.arms_by_subgroup(nuisances, pair, subgroups):
            effect = difference(arms.treated, arms.control, str(name))
            effects[name] = self._with_findings(effect, findings, control=control)
        return effects

    def check_assignment(self, by: ColumnLike) -> Self:
        """Test that an experiment's arms keep their shares within each label of `by`, such as the
        day. If they do not, the average effects are unreliable from now on. `subgroups` calls this.
        """
        check_is_fitted(self)
        log = self.outcomes_.first.log
        subgroups = Subgroups.of(log, by)
        name = getattr(by, "name", None)
        if subgroups.is_context or name in log.encoder.owners:  # it is adjusted for
            return self
        title = "the label" if name is None else repr(name)
        findings = depends_on_label(log, self._levels.space, subgroups.codes, title)
        new = [each for each in findings if each not in self._assignment_findings]
        announce(new, stacklevel=2)
        self._assignment_findings = [*self._assignment_findings, *new]
        for personal in self._models.effects.values():
            personal.average = personal.average.with_findings(new)
        return self

    # The effect given the context

    def _personal(self, treatment: Label, control: Label, outcome: Label) -> PersonalEffects:
        """The model of the effect given the context, which is fitted on first use."""
        return self._models.effect(
            self._nuisances(outcome),
            self._pair(treatment, control),
            average=partial(self.effect, treatment, control, outcome),
        )

    def predict(
        self, X: TableLike, treatment: Label = None, control: Label = None, outcome: Label = None
    ) -> np.ndarray:
        """The effect for people like each row of X. It stays near the average effect unless the
        log shows differences, and it warns of rows that are not `supported`."""
        return self._personal(treatment, control, outcome).predict(X)

    def predict_interval(
        self,
        X: TableLike,
        level: float = 0.95,
        treatment: Label = None,
        control: Label = None,
        outcome: Label = None,
    ) -> np.ndarray:
        """(n, 2): intervals around `predict`, which hold for about the share `level` of people."""
        return self._personal(treatment, control, outcome).interval(X, float(check_level(level)))

    def _ask_distribution(
        self, X: TableLike, treatment: Label, outcome: Label, ask: Callable[..., np.ndarray]
    ) -> np.ndarray:
        """`ask(distribution, x)` for the rows of X, where `distribution` is that of the outcome
        given the encoded context x, under the level `treatment`."""
        nuisances = self._nuisances(outcome)
        pair, code = self._levels.pair_with(treatment)
        distribution = self._models.distribution(nuisances, code)
        personal = self._personal(self._levels.name(pair.treated), control=None, outcome=outcome)
        answers, _ = personal.ask(X, partial(ask, distribution))
        return answers

    def predict_quantiles(
        self, X: TableLike, q: ColumnLike, treatment: Label = None, outcome: Label = None
    ) -> np.ndarray:
        """(n, len(q)): the quantiles of the outcome for people like each row of X, if they got the
        level `treatment`, which may be the control."""
        q = np.atleast_1d(check_level(q, "q"))
        return self._ask_distribution(
            X, treatment, outcome, partial(ArmDistribution.quantiles, q=q)
        )

    def predict_exceedance(
        self, X: TableLike, threshold: float, treatment: Label = None, outcome: Label = None
    ) -> np.ndarray:
        """(n,): the chance that the outcome is above a `threshold` for people like each row of X,
        if they got the level `treatment`, which may be the control."""
        if not isinstance(threshold, Real) or np.isnan(threshold):
            raise InputError(Argument("threshold"), f" must be one number, not {threshold!r}.")
        ask = partial(ArmDistribution.exceedance, threshold=threshold)
        return self._ask_distribution(X, treatment, outcome, ask)[:, 0]

    def test_anyone(
        self, treatment: Label = None, control: Label = None, outcome: Label = None
    ) -> AnyoneTest:
        """Does the treatment change the outcome's distribution for any kind of person? This also
        finds effects that cancel on average, which `test` cannot."""
        personal = self._personal(treatment, control, outcome)
        return changes_anyone(personal.nuisances, personal.contrast, personal.average.diagnostics)

    def supported(
        self, X: TableLike, treatment: Label = None, control: Label = None, outcome: Label = None
    ) -> np.ndarray:
        """For each row of X, whether the log shows both levels on rows like it."""
        return self._personal(treatment, control, outcome).supported(X)

    def heterogeneity(
        self, treatment: Label = None, control: Label = None, outcome: Label = None
    ) -> Heterogeneity:
        """Does the effect differ between people, and along which columns?"""
        return self._personal(treatment, control, outcome).heterogeneity()

    def ranking(
        self,
        by: ColumnLike = None,
        level: float = 0.95,
        treatment: Label = None,
        control: Label = None,
        outcome: Label = None,
    ) -> QiniCurve:
        """The gain from treating the top of a ranking, at every share.

        By default people are ranked by predicted benefit, and judged on rows that the predictions
        never saw. `by` is your own ranking, the highest first: a column's name, or a number for
        each logged row that owes nothing to this log's outcomes.
        """
        personal = self._personal(treatment, control, outcome)
        priority = None
        findings: list[Finding] = []
        if by is not None:
            column, is_context = by_column(personal.nuisances.log, by)
            priority = priorities(column)
            if not is_context:
                arms = self._arms(treatment, control, outcome)
                findings = self._models.check_ranking(column, priority, arms)
        level = float(check_level(level))
        return QiniCurve.of(personal.qini(priority, findings), level, personal.average.name)
