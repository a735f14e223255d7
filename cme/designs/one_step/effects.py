"""What does a treatment do, to the mean and to the whole distribution?"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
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
from cme.checks.control import default_control
from cme.checks.size import MIN_EVENTS
from cme.data.columns import ColumnLike, Label, combination, title
from cme.data.given import Given
from cme.data.log import Seed
from cme.data.subgroups import Subgroups, by_column
from cme.data.table import TableLike
from cme.errors import Argument, InputError
from cme.estimation import distributions
from cme.estimation.analysis import difference, estimate
from cme.estimation.answers import answer
from cme.estimation.arms import (
    balance_between,
    check_estimand,
    other_estimands,
    propensity_table,
    questions_for,
)
from cme.estimation.counterfactual import Counterfactual
from cme.estimation.encoding import check_log
from cme.estimation.fitting import Outcomes, best_model
from cme.estimation.scorecard import metrics
from cme.findings import Finding, announce
from cme.kernels import Kernel
from cme.learning.personal.anyone import changes_anyone
from cme.learning.personal.derived import (
    OutcomeTraces,
    labels_from_predictions,
    ranking_from_predictions,
)
from cme.learning.personal.pair import PersonalEffects
from cme.learning.personal.qini import priorities
from cme.learning.personal.quantiles import ArmDistribution, ConditionalOutcomes
from cme.nuisance.nuisances import Nuisances
from cme.nuisance.settings import Settings
from cme.results.display import check_level
from cme.results.distribution import OutcomeDistribution
from cme.results.estimate import Estimate, Estimates
from cme.results.heterogeneity import AnyoneTest, Heterogeneity
from cme.results.ranking import QiniCurve
from cme.results.scorecard import Ratios, Scorecard
from cme.results.two_sample import TestResult

MIN_ARM = 5  # an arm with fewer rows has no spread to measure


class _Unavailable(ValueError, AttributeError):
    """Also an AttributeError, so that hasattr and notebooks pass over the property."""


@contextmanager
def _as_attribute() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise _Unavailable(str(error)) from None


class TreatmentEffect(BaseEstimator):
    """Effects of a discrete treatment, adjusted for the context.

    The methods take `treatment` and `control` to pick any pair of levels. With two levels, both
    may be left out. They take `outcome` to pick a column of y, if it has several.

    Args:
        estimand: "ate" averages over everyone, "att" over those who got the treatment, and "atc"
            over the controls. "overlap" weighs each row by e (1 − e), so that it speaks for those
            who could have had either, and can be answered where overlap is poor.
        control: The level to compare against; by default one that is named as a control, such as
            "placebo" or "no mail", or else the first, sorted.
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
    ) -> Self:
        """The arguments are those of `PolicyEvaluator.fit`. `propensity` is the probability of
        the level that each row *received*, so 1 − e(x) for a control. Of a `treatment` with
        several columns, each combination is a level, named like "email=1, sms=0" or (1, 0)."""
        check_estimand(self.estimand)
        if treatment is None:
            raise InputError(Argument("treatment"), " is missing: give the level of each row.")
        settings = Settings.of(self, X)
        given = Given(
            y,
            treatment,
            role="treatment",
            propensity=propensity,
            groups=groups,
            randomized=randomized,
            sample_weight=sample_weight,
            missing_outcome=self.missing_outcome,
            time=time,
            counts=counts,
        )
        logs = check_log(
            X, given, seed=settings.seed, action_type="discrete", compact=settings.is_learned
        )
        nuisances = best_model(logs, settings)
        space, name = nuisances.space, title(treatment, "treatment")
        assert isinstance(space, Discrete)
        if space.n_cells < 2:
            raise InputError(name, " has one level only, so there is nothing to compare.")
        if (
            self.estimand != "ate"
            and space.n_cells > 2
            and not (propensity is None and time is None)
        ):
            raise InputError(
                f"With several treatments, the estimand {self.estimand!r} cannot use a time, or "
                "one propensity a row. Use ",
                Argument("estimand", "ate"),
                ", or keep the rows of two levels.",
            )
        self.treatments_, self.n_features_in_ = space.levels, len(nuisances.log.encoder.columns)
        self.space_, self._parts = space, _part_names(treatment)
        control, self._warnings = default_control(space.levels.tolist())
        if self.control is not None:
            control, self._warnings = self._code(self.control), []
        announce(self._warnings, stacklevel=2)
        self.control_ = space.levels.tolist()[control]
        self._of_average: list[Finding] = []
        self.outcomes_, self.estimand_ = Outcomes(nuisances), self.estimand
        usable = nuisances.log.seen.all(axis=1) & (nuisances.log.weights > 0)
        self._sizes = np.bincount(nuisances.log.action, usable, space.n_cells).astype(int)
        self._arms: dict[tuple[int, int, object], Counterfactual] = {}
        self._people: dict[tuple[int, int, int], PersonalEffects] = {}
        self._conditional: dict[int, ConditionalOutcomes] = {}
        if space.n_cells == 2:
            self._levels(None, None)
        return self

    def _code(self, level: Label) -> int:
        if isinstance(level, tuple) and len(level) == len(self._parts) > 1:
            level = combination(self._parts, level)
        return int(self.space_.codes([level])[0])

    def _levels(self, treatment: Label, control: Label) -> tuple[int, int]:
        """The codes of a pair of levels."""
        check_is_fitted(self)
        space = self.space_
        second = self._code(self.control_ if control is None else control)
        if treatment is None and space.n_cells > 2:
            raise ValueError(
                f"There are {space.n_cells} levels. Name one as treatment=, or read effects_ for "
                "each against the control."
            )
        first = 1 - second if treatment is None else self._code(treatment)
        if first == second:
            raise ValueError(
                f"{treatment!r} is the control. Name another level, or another control."
            )
        for code in (first, second):
            if self._sizes[code] < MIN_ARM:
                whole = self._sizes[code] == space.counts[code]
                rows = "rows" if whole else "rows with an outcome and a weight"
                raise InputError(
                    f"The arm {space.levels.tolist()[code]!r} has {self._sizes[code]} {rows}, too "
                    f"few to estimate (the least is {MIN_ARM}). Merge it, or leave it out.",
                    argument="treatment",
                )
        return first, second

    def _answer(
        self, nuisances: Nuisances, pair: tuple[int, int], rows: np.ndarray
    ) -> list[Counterfactual]:
        """Both arms of a pair, averaged over a mask of the log's rows."""
        questions = questions_for(
            nuisances, estimand=self.estimand_, pair=pair, levels=self.treatments_, rows=rows
        )
        named = zip(
            answer(nuisances, questions), self.treatments_[list(pair)].tolist(), strict=True
        )
        return [part.about(f"Under {level!r}") for part, level in named]

    def _pair(self, treatment: Label, control: Label, nuisances: Nuisances) -> list[Counterfactual]:
        pair = self._levels(treatment, control)
        keys = [
            (nuisances.outcome.column, code, None if self.estimand_ == "ate" else pair)
            for code in pair
        ]
        if any(key not in self._arms for key in keys):
            everyone = np.ones_like(nuisances.outcome.seen)
            self._arms |= dict(zip(keys, self._answer(nuisances, pair, everyone), strict=True))
        return [self._arms[key] for key in keys]

    def _nuisances(self, outcome: Label) -> Nuisances:
        check_is_fitted(self)
        return self.outcomes_[outcome]

    def _names(self, treatment: Label, control: Label) -> list[Label]:
        return [self.treatments_.tolist()[code] for code in self._levels(treatment, control)]

    def effect(
        self, treatment: Label = None, control: Label = None, outcome: Label = None
    ) -> Estimate:
        """The average effect of one level against another."""
        first, second = self._pair(treatment, control, self._nuisances(outcome))
        found = difference(first, second, "{} − {}".format(*self._names(treatment, control)))
        return self._warned(found, control, self._of_average)

    def _warned(self, found: Estimate, control: Label, faults: Sequence[Finding] = ()) -> Estimate:
        """With the doubt about a control that no one named, and `faults` that spoil it."""
        checks = found.diagnostics.with_findings(self._warnings if control is None else ())
        faults = [*other_estimands(checks, self.estimand_), *faults]
        return replace(found, diagnostics=checks.with_findings(faults))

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
        first, second = self.arms(treatment, control, outcome).values()
        if kind == "odds":
            first, second = first.odds(), second.odds()
        name = f"{kind} ratio, {first.name} / {second.name}"
        return self._warned(replace(first / second, name=name), control, self._of_average)

    @property
    def effect_(self) -> Estimate:
        """The average effect, for two levels and one outcome."""
        check_is_fitted(self)
        with _as_attribute():
            return self.effect()

    @property
    def effects_(self) -> Estimates:
        """Each level against the control. With several outcomes the keys are (level, column)."""
        check_is_fitted(self)
        levels = [level for level in self.treatments_.tolist() if level != self.control_]
        names = self.outcomes_.first.log.outcome_names
        with _as_attribute():
            if len(names) == 1:
                return Estimates({level: self.effect(level) for level in levels})
            return Estimates({(t, n): self.effect(t, outcome=n) for t in levels for n in names})

    def arms(
        self, treatment: Label = None, control: Label = None, outcome: Label = None
    ) -> Estimates:
        """The mean outcome under each of the two levels, on the estimand's population.

        Each has a `distribution`, and an `embedding` that herds samples of all columns of y.
        """
        pair = self._pair(treatment, control, self._nuisances(outcome))
        named = zip(self._names(treatment, control), pair, strict=True)
        return Estimates({name: estimate(part, str(name)) for name, part in named})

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
            treatment: As elsewhere, like `control`.
            ratios: Ratio metrics, such as `{"per order": ("revenue", "orders")}`.
            minimize: The metrics for which lower is better; it is then higher for the others.
        """
        pair, everyone = self._levels(treatment, control), self.outcomes_.first.log.weights >= 0
        found = metrics(self.outcomes_, partial(self._answer, pair=pair, rows=everyone))
        for name, metric in found.items():
            change = self._warned(metric.change, control, self._of_average)
            found[name] = metric._replace(change=change)
        return Scorecard.of(found, ratios, minimize)

    def balance(
        self, treatment: Label = None, control: Label = None, outcome: Label = None
    ) -> pd.DataFrame:
        """The table that a journal asks for. For each context column or level: each arm's size
        (`n_treated`), `mean_`, `sd_` and `weighted_` mean, and the standardised differences between
        the arms, `smd_before` and `smd_after` weighting."""
        arms = self._pair(treatment, control, self._nuisances(outcome))
        return balance_between(arms, self._levels(treatment, control))

    def propensities(self, treatment: Label = None, control: Label = None) -> pd.DataFrame:
        """For the rows of the two levels, by their positions: their `arm`, and their `propensity`
        score, the chance of the treatment against the control."""
        nuisances, pair = self._nuisances_of_first(), self._levels(treatment, control)
        return propensity_table(nuisances, pair, self.treatments_)

    def distributions(
        self, treatment: Label = None, control: Label = None, outcome: Label = None
    ) -> dict[Label, OutcomeDistribution]:
        """Both counterfactual distributions, by level, the treatment's first."""
        pair = self._pair(treatment, control, self._nuisances(outcome))
        return dict(
            zip(self._names(treatment, control), distributions.distributions(pair), strict=True)
        )

    def herd(self, level: Label, n: int, control: Label = None) -> np.ndarray:
        """`n` representative outcomes under a level: (n,), or (n, q) for several columns of y."""
        check_is_fitted(self)
        code, reference = (
            self._code(level),
            self._code(self.control_ if control is None else control),
        )
        other = self.treatments_[int(reference == 0)] if code == reference else level
        pair = self._pair(other, control, self.outcomes_.first)
        return np.asarray(distributions.embedding(pair[int(code == reference)]).herd(n))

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
        q, tail = np.atleast_1d(check_level(q, "q")), (1 - check_level(level)) / 2
        first, second = self.distributions(treatment, control, outcome).values()
        draws = first.quantile_draws(q) - second.quantile_draws(q)
        effect = first.quantile(q) - second.quantile(q)
        lower, upper = np.quantile(draws, [tail, 1 - tail], axis=0, method="inverted_cdf")
        checks = self.effect(treatment, control, outcome).diagnostics
        columns = {
            "effect": effect,
            "stderr": draws.std(axis=0),
            "lower": np.minimum(lower, effect),
            "upper": np.maximum(upper, effect),
            "treated": first.quantile(q),
            "control": second.quantile(q),
            "reliable": checks.reliable
            & (np.minimum(q, 1 - q) * checks.effective_sample_size >= MIN_EVENTS),
        }
        return pd.DataFrame(columns, index=pd.Index(q, name="quantile"))

    def test(self, treatment: Label = None, control: Label = None) -> TestResult:
        """Do the two counterfactual distributions differ? With several outcomes, the joint ones."""
        first, second = self._pair(treatment, control, self._nuisances_of_first())
        return distributions.test(first, second)

    def subgroups(
        self, by: ColumnLike, treatment: Label = None, control: Label = None, outcome: Label = None
    ) -> Estimates:
        """The average effect within each level of `by`: a column's name, a list of names, or a
        label for each row. `.simultaneous()` gives intervals that hold for all at once.

        The labels must be known before the treatment. Labels made from the outcome, from an
        estimate's `scores` or from `predict` are marked unreliable: use `ranking` for those.
        """
        nuisances, pair = self._nuisances(outcome), self._levels(treatment, control)
        log, groups, doubts = nuisances.log, Subgroups.of(nuisances.log, by), []
        if not groups.is_context:
            doubts = self._traces(treatment, control, outcome).in_labels(groups.codes)
            doubts = doubts or labels_from_predictions(
                groups.column, groups.codes, [*self._people.values()]
            )
            if not doubts:
                self.check_assignment(by)
        counted = {"att": pair[:1], "atc": pair[1:], "overlap": pair}.get(self.estimand_)
        effects, is_counted = Estimates(), counted is None or np.isin(log.action, counted)
        for code, name in enumerate(groups.names):
            rows = groups.codes == code
            if np.any(log.weights[rows & is_counted]):
                first, second = self._answer(nuisances, pair, rows)
                effects[name] = self._warned(difference(first, second, str(name)), control, doubts)
        return effects

    def check_assignment(self, by: ColumnLike) -> Self:
        """Test that an experiment's arms keep their shares within each label of `by`, such as the
        day. If they do not, the average effects are unreliable from now on. `subgroups` calls this.
        """
        log = self._nuisances_of_first().log
        groups, name = Subgroups.of(log, by), getattr(by, "name", None)
        if not groups.is_context and name not in log.encoder.owners:
            title = "the label" if name is None else repr(name)
            found = depends_on_label(log, self.space_, groups.codes, title)
            announce((each for each in found if each not in self._of_average), stacklevel=2)
            self._of_average = list(dict.fromkeys([*self._of_average, *found]))
        return self

    def _nuisances_of_first(self) -> Nuisances:
        check_is_fitted(self)
        return self.outcomes_.first

    def _traces(self, treatment: Label, control: Label, outcome: Label) -> OutcomeTraces:
        return OutcomeTraces.of(self._pair(treatment, control, self._nuisances(outcome)))

    def _personal(self, treatment: Label, control: Label, outcome: Label) -> PersonalEffects:
        nuisances, pair = self._nuisances(outcome), self._levels(treatment, control)
        if (key := (nuisances.outcome.column, *pair)) not in self._people:
            average = self.effect(treatment, control, outcome)
            self._people[key] = PersonalEffects(nuisances, pair, average)
        return self._people[key]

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

    def _under(
        self, X: TableLike, treatment: Label, outcome: Label, ask: Callable[..., np.ndarray]
    ) -> np.ndarray:
        """Asks the distribution under one level about each row of X."""
        nuisances = self._nuisances(outcome)
        is_control = treatment is not None and self._code(treatment) == self._code(self.control_)
        other = self.treatments_[int(self._code(self.control_) == 0)] if is_control else treatment
        arm = self._levels(other, None)[int(is_control)]
        if (column := nuisances.outcome.column) not in self._conditional:
            self._conditional[column] = ConditionalOutcomes.fit(nuisances)
        question = partial(ask, self._conditional[column][arm])
        return self._personal(other, None, outcome).ask(X, question)[0]

    def predict_quantiles(
        self, X: TableLike, q: ColumnLike, treatment: Label = None, outcome: Label = None
    ) -> np.ndarray:
        """(n, len(q)): the quantiles of the outcome for people like each row of X, if they got the
        level `treatment`, which may be the control."""
        q = np.atleast_1d(check_level(q, "q"))
        return self._under(X, treatment, outcome, partial(ArmDistribution.quantiles, q=q))

    def predict_exceedance(
        self, X: TableLike, threshold: float, treatment: Label = None, outcome: Label = None
    ) -> np.ndarray:
        """(n,): likewise, the chance that the outcome is above a `threshold`."""
        if not isinstance(threshold, Real) or np.isnan(threshold):
            raise InputError(Argument("threshold"), f" must be one number, not {threshold!r}.")
        ask = partial(ArmDistribution.exceedance, threshold=threshold)
        return self._under(X, treatment, outcome, ask)[:, 0]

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
        personal, priority, doubts = self._personal(treatment, control, outcome), None, []
        if by is not None:
            column, named = by_column(personal.nuisances.log, by)
            priority = priorities(column)
            if not named:
                doubts = self._traces(treatment, control, outcome).in_ranking(priority)
                doubts = doubts or ranking_from_predictions(
                    column, priority, [*self._people.values()]
                )
        level, name = float(check_level(level)), personal.average.name
        return QiniCurve.of(personal.qini(priority, doubts), level, name)


def _part_names(treatment: ColumnLike) -> list[Label]:
    """The names of a treatment's columns, if it is a table."""
    names = getattr(treatment, "column_names", getattr(treatment, "columns", None))
    return list(range(np.prod(np.shape(treatment)[1:], dtype=int)) if names is None else names)
