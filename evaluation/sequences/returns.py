"""A policy's return over whole episodes, by the model, and checked against the log."""

from __future__ import annotations

import copy
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import norm

from cme import Estimate, Finding, SequentialEvaluator
from cme.results.diagnostics import Diagnostics
from cme.results.display import Json, rounded
from drl import ActorCritic, DeconfoundingModel, Trajectories
from drl.models.cautions import ENDINGS_IGNORED, TIMED_ENDINGS, ends_unseen, ignores_endings
from drl.models.ensemble import Ensemble
from drl.models.players import AgentLike, Player, remembers
from drl.models.returns import ImaginedReturns, imagine_returns
from drl.networks import Draws
from drl.training import require_counts
from evaluation.sequences.scoring import STRATA_ONLY, aim, imputed_strata

AGREES = "which agrees"
_ROLLOUTS = 2000  # for each member; their noise is then small beside the members' spread
_MOST_UNSUPPORTED = 0.02  # of the decisions, since one bad guess can decide an episode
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
        """The members' mean. Each is a bootstrap refit, and their mean has a little noise too."""
        error = members.std(ddof=1) * (1 + 1 / len(members)) ** 0.5
        stderr = float(np.hypot(error, allowance))
        degrees = (len(members) - 1) * (stderr / error) ** 4 if error else np.inf  # Satterthwaite
        fields |= {"members": members, "bias_allowance": allowance, "degrees_of_freedom": degrees}
        return cls(float(members.mean()), stderr, diagnostics, **fields)

    def __sub__(self, other: Estimate | float) -> ModelReturn:
        if not isinstance(other, ModelReturn):
            return NotImplemented
        gaps = self.members - other.members
        return self.across(
            gaps,
            max(self.bias_allowance, other.bias_allowance) if gaps.any() else 0.0,
            self.diagnostics.merged(other.diagnostics),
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
        horizon: The steps that a return counts.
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
        horizon: int = 20,
        *,
        refit: bool = False,
        cross_check: bool = True,
        greater_is_better: bool = True,
        random_state: int | None = None,
    ) -> None:
        if not isinstance(model, DeconfoundingModel):
            raise TypeError(
                "Scoring needs a DeconfoundingModel. The agent itself may come from any."
            )
        model._fitted(data)
        if model.network_.ends and data.terminal is None:
            raise ValueError(
                "The model has learned endings, but this log marks none. Give it the same terminal "
                "column as the log that the model was fitted on."
            )
        require_counts(horizon=horizon)
        self.model, self.data, self.horizon = model, data, horizon
        self.refit, self.cross_check, self.greater_is_better = refit, cross_check, greater_is_better
        self._seed = int(np.random.default_rng(random_state).integers(2**31))

    def score(self, policy: AgentLike, name: str = "policy") -> ModelReturn:
        """The mean return from the log's first states. None is the logger, who sees strata."""
        if self._flatters(policy):
            return self._impartial.score(policy, name)
        imagined = self._imagine(policy)
        # The members all smooth alike where the log is thin, which their spread cannot show. So
        # allow for the noise that weighing the actions, with no smoothing, would add.
        allowance = self.judge.network_.uncertainty() * max(0, imagined.weight - 1) ** 0.5
        result = ModelReturn.across(
            imagined.values,
            float(allowance),
            self._diagnose(policy, imagined),
            name=name,
            greater_is_better=self.greater_is_better,
        )
        return self._checked(result, policy) if self.cross_check else result

    def compare(self, policy: AgentLike, baseline: AgentLike = None) -> ModelReturn:
        """`policy` minus `baseline`, which is the logger by default."""
        scorer = self._impartial if self._flatters(policy) or self._flatters(baseline) else self
        name = "logger" if baseline is None else "baseline"
        return scorer.score(policy) - scorer.score(baseline, name)

    @cached_property
    def judge(self) -> DeconfoundingModel:
        """The ensemble that plays the policies."""
        ready = isinstance(self.model.network_, Ensemble) and not self.refit
        return self.model if ready else self.model.refitted(self.data, self._seed)

    @cached_property
    def evaluator(self) -> SequentialEvaluator:
        """Fitted to the log, with a draw of each episode's stratum as one more column."""
        network, data = self.model.network_, self.data
        states = self.model.row_states(data)
        strata = imputed_strata(self.judge, data, np.random.default_rng(self._seed))
        kind = "discrete" if network.layout.levels else "continuous"
        # Its warnings speak of columns that the user never saw; its verdict goes into the notes.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return SequentialEvaluator(self.horizon, random_state=self._seed, action_type=kind).fit(
                np.column_stack([states, strata[data.owner]]),
                data.rows.rewards,
                action=data.rows.actions,
                episode=data.owner,
                step=data.position,
                terminal=data.ended,
            )

    @cached_property
    def _impartial(self) -> ReturnScorer:
        """The same, with `refit`."""
        other = copy.copy(self)
        other.refit = True
        for fitted in ("judge", "evaluator"):
            vars(other).pop(fitted, None)
        return other

    def _flatters(self, policy: AgentLike) -> bool:
        """Whether the policy trained in the ensemble that would judge it, and `data` is new."""
        return (
            not self.refit
            and isinstance(self.model.network_, Ensemble)
            and _trained_on(policy, self.model.fingerprint_)
            and not _trained_on(policy, self.data.fingerprint)
        )

    @cached_property
    def _first(self) -> torch.Tensor:
        states = self.model.row_states(self.data.head(1))
        return torch.as_tensor(states, device=self.model.network_.starts.device)

    def _imagine(self, policy: AgentLike) -> ImaginedReturns:
        network, n = self.judge.network_, max(100, round(min(1, self.model.effort) * _ROLLOUTS))
        assert isinstance(network, Ensemble)
        return imagine_returns(network, policy, self._first, self.horizon, n, self._seed)

    def _diagnose(self, policy: AgentLike, imagined: ImaginedReturns) -> Diagnostics:
        found, flaws, doubts = self.model.diagnostics_, [], []
        if imagined.unsupported > _MOST_UNSUPPORTED:
            flaws.append(
                f"For {imagined.unsupported:.0%} of the policy's decisions, the log has almost no "
                "example in that state and stratum. Keep to actions that the logger tries."
            )
        if self.model.network_.filter.scaler.beyond(self._first).any(1).float().mean() > 0.1:
            flaws.append("Many first states lie outside the model's range. Check their units.")
        if _trained_on(policy, self.judge.fingerprint_):
            flaws.append(
                "The agent was trained on these episodes, which flatters it. Score it on others."
            )
        if ends_unseen(self.data):
            flaws.append(TIMED_ENDINGS)
        if self.data.ends and not self.judge.network_.ends:
            flaws.append("These episodes end, and the model's never did. Fit it with terminal.")
        if ignores_endings(self.data):
            doubts.append(ENDINGS_IGNORED)
        if self.horizon > (longest := self.data.lengths.max()):
            doubts.append(f"No logged episode passes step {longest}; later steps are taken alike.")
        rows = self.judge.network_.support.sum().item()
        diagnostics = Diagnostics(
            True, (), rows / max(1, imagined.weight), imagined.unsupported, assumption=STRATA_ONLY
        )
        diagnostics = diagnostics.with_findings(
            Finding("model_misfit", flaw) for flaw in (*flaws, *found.flaws)
        )
        return diagnostics.with_findings(
            Finding("model_doubt", doubt, unreliable=False)
            for doubt in (*doubts, *filter(None, [found.unclear]))
        )

    def _checked(self, result: ModelReturn, policy: AgentLike) -> ModelReturn:
        diagnostics = result.diagnostics
        if policy is None:
            other = self.evaluator.logged()
        elif (actions := self._on_the_log(policy)) is not None:
            other = self.evaluator.evaluate(actions)
        else:
            note = "There is no cross-check, since this agent's memory cannot follow a log."
            return replace(result, diagnostics=replace(diagnostics, notes=(note,)))
        error = np.hypot(result.stderr, other.stderr)
        value, reach = (rounded(x, other.stderr) for x in (other.value, 1.96 * other.stderr))
        said = f"For {result.name!r}, the cross-check on logged episodes gives {value} ± {reach}"
        if abs(result.value - other.value) > _DISAGREEMENT * error:
            warning = f"{said}, which contradicts the model. One of the two is off."
            diagnostics = diagnostics.with_findings([Finding("outside_bounds", warning)])
        else:
            weak = "" if other.diagnostics.reliable else ", but is itself not reliable"
            diagnostics = replace(diagnostics, notes=(f"{said}, {AGREES}{weak}.",))
        brief = Estimate(other.value, other.stderr, other.diagnostics, name="cross-check")
        return replace(result, diagnostics=diagnostics, cross_check=brief)

    def _on_the_log(self, policy: AgentLike) -> np.ndarray | pd.DataFrame | None:
        """What the policy would do on each logged row."""
        if isinstance(policy, ActorCritic):
            return policy.replay_log(self.data)
        network, logged = self.model.network_, self.data.rows.actions
        player = Player(policy, network, Draws(0), tables=True)
        if remembers(policy):
            player.ask(network.layout.observations(self.data.head(1)))
            if player.memory is not None:
                return None
        answer = player.ask(network.layout.observations(self.data))
        if answer.shape == logged.shape:
            return answer
        chances = pd.DataFrame(answer, columns=network.layout.levels)
        return chances.loc[:, chances.any()]


def score_returns(
    model: DeconfoundingModel,
    policy: AgentLike,
    data: Trajectories,
    horizon: int = 20,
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
        greater_is_better=aim(greater_is_better, policy),
        random_state=random_state,
    )
    return scorer.score(policy, "logger" if policy is None else "policy")


def _trained_on(policy: AgentLike, fingerprint: list[int]) -> bool:
    """Whether this is an agent whose model saw most of the episodes with that fingerprint."""
    seen = getattr(getattr(policy, "model_", None), "fingerprint_", None)
    if not seen or not fingerprint:
        return False
    comparable = [mark in seen for mark in fingerprint if mark <= max(seen)]
    return sum(comparable) > _SAME_LOG * len(comparable)
