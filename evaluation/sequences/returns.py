"""A policy's return over whole episodes, by the model, and checked against the log."""

from __future__ import annotations

import copy
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, overload

import numpy as np
import pandas as pd
from scipy.stats import norm

from cme import Estimate, Finding, SequentialEvaluator
from cme.results.diagnostics import Diagnostics
from cme.results.display import Json, rounded
from drl import ActorCritic, DeconfoundingModel, Trajectories
from drl.arguments import require_counts
from drl.models import AgentLike
from evaluation.sequences.adjustment import (
    action_type,
    imputed_strata,
    prefers_greater,
    require_default_model,
)

AGREES = "which agrees"
"""How the note of a cross-check ends, if that gives no cause for doubt."""
_DISAGREEMENT = float(norm.ppf(0.995))  # standard errors: one sound score in 100 is discarded
_SAME_LOG = 0.6  # the share of episodes in common; in a small world some recur by chance


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ModelReturn(Estimate):
    """An `Estimate` of an episode's return. `a - b` pairs two by member and by rollout.

    Attributes:
        members: The return by each member of the ensemble. Their spread is the sampling error.
        cross_check: `SequentialEvaluator`'s estimate given the strata, where there is one.
    """

    members: np.ndarray
    cross_check: Estimate | None = None

    @classmethod
    def across(
        cls, members: np.ndarray, allowance: float, diagnostics: Diagnostics, **fields: Any
    ) -> ModelReturn:
        """The mean of the m `members`' returns, with a further `allowance` for bias.

        Each member is a bootstrap refit, and their mean has a little noise of its own, so the
        sampling error is their standard deviation times √(1 + 1/m). The degrees of freedom are
        Satterthwaite's.
        """
        sampling_error = members.std(ddof=1) * (1 + 1 / len(members)) ** 0.5
        stderr = float(np.hypot(sampling_error, allowance))
        degrees = (len(members) - 1) * (stderr / sampling_error) ** 4 if sampling_error else np.inf
        return cls(
            value=float(members.mean()),
            stderr=stderr,
            diagnostics=diagnostics,
            members=members,
            bias_allowance=allowance,
            degrees_of_freedom=degrees,
            **fields,
        )

    @overload
    def __sub__(self, other: ModelReturn) -> ModelReturn: ...

    @overload
    def __sub__(self, other: Estimate | float) -> Estimate: ...

    def __sub__(self, other: Estimate | float) -> Estimate:
        if not isinstance(other, ModelReturn):
            return super().__sub__(other)
        differences = self.members - other.members
        return self.across(
            differences,
            allowance=max(self.bias_allowance, other.bias_allowance) if differences.any() else 0.0,
            diagnostics=self.diagnostics.merged(other.diagnostics),
            name=f"{self.name} − {other.name}",
            baseline=other.value,
            greater_is_better=self.greater_is_better,
        )

    def to_dict(self) -> Json:
        check = self.cross_check
        brief = check and {"value": check.value, "stderr": check.stderr}
        return super().to_dict() | {"cross_check": brief}


class ReturnScorer:
    """Scores any number of policies with one ensemble and one cross-check.

    Args:
        model: Gives the states and the strata, and the ensemble if it is one.
        data: Gives the first states and the cross-check; best held out from the model.
        horizon: The steps that a return counts; by default, those of `data`.
        refit: Learn the ensemble anew from `data`, for every policy. Without it, that is done only
            for an agent that trained in `model`, as it has learned the model's errors too, and for
            a model that is no ensemble.
        cross_check: False skips `SequentialEvaluator`.
        greater_is_better: Decides a comparison's verdict.
        random_state: Fixes every draw.

    Examples:
        >>> action = np.random.default_rng(0).integers(2, size=(100, 3))
        >>> noise = np.random.default_rng(1).normal(size=(2, 100, 3))
        >>> data = Trajectories(noise[0], action, action + 0.1 * noise[1])  # action 1 pays 1
        >>> model = DeconfoundingModel(1, hidden=8, effort=0.01, random_state=0).fit(data)
        >>> round(ReturnScorer(model, data, 3, cross_check=False, random_state=0).score(1).value)
        3
    """

    def __init__(
        self,
        model: DeconfoundingModel,
        data: Trajectories,
        horizon: int | None = None,
        *,
        refit: bool = False,
        cross_check: bool = True,
        greater_is_better: bool = True,
        random_state: int | None = None,
    ) -> None:
        require_default_model(model)
        model.check_log(data)
        if model.ends_ and data.terminal is None:
            raise ValueError(
                "The model has learned endings, but this log marks none. Give it the same terminal "
                "column as the log that the model was fitted on."
            )
        horizon = data.horizon if horizon is None else horizon
        require_counts(horizon=horizon)
        self.model = model
        self.data = data
        self.horizon = horizon
        self.refit = refit
        self.cross_check = cross_check
        self.greater_is_better = greater_is_better
        self._seed = int(np.random.default_rng(random_state).integers(2**31))

    def score(self, policy: AgentLike, name: str | None = None) -> ModelReturn:
        """The mean return from the log's first states. None is the logger, who sees strata."""
        name = name or ("logger" if policy is None else "policy")
        if self._needs_refit(policy):
            return self._with_refit.score(policy, name)
        imagined = self.judge.imagine_returns(policy, self.data, self.horizon, self._seed)
        diagnostics = imagined.diagnostics
        if _trained_on(policy, self.judge.fingerprint_):
            problem = "The agent was trained on these episodes, which flatters it."
            finding = Finding("not_held_out", f"{problem} Score it on others.")
            diagnostics = diagnostics.with_findings([finding])
        result = ModelReturn.across(
            imagined.values,
            allowance=imagined.allowance,
            diagnostics=diagnostics,
            name=name,
            greater_is_better=self.greater_is_better,
        )
        return self._cross_checked(result, policy) if self.cross_check else result

    def compare(self, policy: AgentLike, baseline: AgentLike = None) -> ModelReturn:
        """`policy` minus `baseline`, which is the logger by default."""
        refit = self._needs_refit(policy) or self._needs_refit(baseline)
        scorer = self._with_refit if refit else self
        name = "logger" if baseline is None else "baseline"
        return scorer.score(policy) - scorer.score(baseline, name)

    @cached_property
    def judge(self) -> DeconfoundingModel:
        """The model whose ensemble plays the policies: the given one, or a refit to the log."""
        if self.model.is_ensemble_ and not self.refit:
            return self.model
        return self.model.refitted(self.data, random_state=self._seed)

    @cached_property
    def evaluator(self) -> SequentialEvaluator:
        """The cross-check's estimator, fitted to the log's states and to a draw of its strata."""
        data = self.data
        states = self.model.row_states(data)
        strata = imputed_strata(self.judge, data, np.random.default_rng(self._seed))
        evaluator = SequentialEvaluator(
            self.horizon, random_state=self._seed, action_type=action_type(self.model)
        )
        # Its warnings speak of columns that the user never saw; its verdict goes into the notes.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return evaluator.fit(
                np.column_stack([states, strata]),
                data.rows.rewards,
                action=data.rows.actions,
                episode=data.owner,
                step=data.position,
                terminal=data.ended,
            )

    @cached_property
    def _with_refit(self) -> ReturnScorer:
        """A copy of this scorer with `refit=True`, and with the same seed."""
        other = copy.copy(self)
        other.refit = True
        for cached in ("judge", "evaluator"):
            vars(other).pop(cached, None)
        return other

    def _needs_refit(self, policy: AgentLike) -> bool:
        """Whether `policy` trained in the ensemble that would judge it, and not on this log."""
        return (
            not self.refit
            and self.model.is_ensemble_
            and _trained_on(policy, self.model.fingerprint_)
            and not _trained_on(policy, self.data.fingerprint)
        )

    def _cross_checked(self, result: ModelReturn, policy: AgentLike) -> ModelReturn:
        """`result` with `evaluator`'s estimate beside it; unreliable if the two clearly differ."""
        diagnostics = result.diagnostics
        if policy is None:
            check = self.evaluator.logged()
        elif (actions := self._actions_on_log(policy)) is not None:
            check = self.evaluator.evaluate(actions)
        else:
            note = "There is no cross-check, since this agent's memory cannot follow a log."
            return replace(result, diagnostics=diagnostics.with_notes(note))

        value, margin = (
            rounded(check.value, check.stderr),
            rounded(1.96 * check.stderr, check.stderr),
        )
        said = f"For {result.name!r}, the cross-check on logged episodes gives {value} ± {margin}"
        if abs(result.value - check.value) > _DISAGREEMENT * np.hypot(result.stderr, check.stderr):
            warning = f"{said}, which contradicts the model. One of the two is off."
            diagnostics = diagnostics.with_findings([Finding("cross_check_differs", warning)])
        else:
            caveat = "" if check.diagnostics.reliable else ", but is itself not reliable"
            diagnostics = diagnostics.with_notes(f"{said}, {AGREES}{caveat}.")
        summary = Estimate(check.value, check.stderr, check.diagnostics, name="cross-check")
        return replace(result, diagnostics=diagnostics, cross_check=summary)

    def _actions_on_log(self, policy: AgentLike) -> np.ndarray | pd.DataFrame | None:
        """What `policy` would do on each logged row: its actions, or a table of its probabilities.

        It is None for a user's agent with a memory, which cannot be told the logged actions.
        """
        if isinstance(policy, ActorCritic):
            return policy.replay_log(self.data)
        return self.model.policy_on_log(policy, self.data)


def score_returns(
    model: DeconfoundingModel,
    policy: AgentLike,
    data: Trajectories,
    horizon: int | None = None,
    random_state: int | None = None,
    *,
    greater_is_better: bool | None = None,
    cross_check: bool = True,
) -> ModelReturn:
    """The mean return of an episode under `policy`, endings included. See `ReturnScorer`.

    `policy` is an agent, a fitted learner, one action, a dictionary of each action's chance, None
    for the logger, or a function of the context's columns that gives actions or probabilities. An
    agent that trained in `model` is judged by an ensemble that is fitted to `data` alone.
    """
    scorer = ReturnScorer(
        model,
        data,
        horizon,
        cross_check=cross_check,
        greater_is_better=prefers_greater(greater_is_better, [policy]),
        random_state=random_state,
    )
    return scorer.score(policy)


def _trained_on(policy: AgentLike, fingerprint: list[int]) -> bool:
    """Whether `policy` is an agent whose model saw most of the episodes with that `fingerprint`.

    Each fingerprint holds only a log's smallest checksums, so the two are compared as far as the
    model's goes.
    """
    trained_on = getattr(getattr(policy, "model_", None), "fingerprint_", None)
    if not trained_on:
        return False
    shared = [checksum in trained_on for checksum in fingerprint if checksum <= max(trained_on)]
    return sum(shared) > _SAME_LOG * len(shared)
