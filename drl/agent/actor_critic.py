"""The actor-critic of sec. 3.5, trained inside a fitted model."""

from __future__ import annotations

import copy
from collections.abc import Callable
from numbers import Real
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from drl.agent.memory import Memory, Situation, situation
from drl.agent.policies import CellPolicy, GaussianActor, Policy
from drl.agent.training import Practice, ValueScale, anchors
from drl.agent.training import lambda_returns as lambda_returns
from drl.models import DeconfoundingModel, PaperModel, SequenceModel
from drl.networks import Draws
from drl.storage import Stored
from drl.training import require_choice, require_counts
from drl.trajectories import Array, Trajectories

_MODELS = {kind.__name__: kind for kind in (DeconfoundingModel, PaperModel)}


class ActorCritic(Stored):
    """Follows the gradient of eq. 21 on a model's rollouts, paid by its do-reward.

    On a model with a confounder this is the deconfounding agent; on one without, the vanilla.
    It maximises the return, endings included, and acts on its belief in the stratum.

    Parameters
    ----------
    n_iterations, n_rollouts, horizon : int
        Each iteration imagines `n_rollouts` rollouts of `horizon` steps from logged states.
    continuation : float
        The chance that a rollout carries on from where one of the last iteration ended. This
        lets the agent practise in the states it reaches, which may be rare in the log.
    discount, trace_decay : float
        γ and λ of the returns. λ = 0 gives the paper's one-step return.
    entropy : float
        The first weight of an entropy bonus, which falls to zero over the training.
    caution : float
        Where the model is an ensemble, the agent starts from the logger's policy, and each nat of
        divergence from it must gain this many standard errors of the log's mean return.
    rewards : "expected" or "sampled"
        Pay the do-reward's mean, or draws of it.
    replay : int
        The capacity of a replay memory, from which each imagined step takes one batch of 128
        one-step returns. 0 takes one update an iteration, on the fresh rollouts.
    architecture : "lean" or "paper"
        "lean" chooses among the action cells. "paper" has Table 2's softplus and batch
        normalisation, a constant learning rate, and a Gaussian for continuous actions.
    hidden : int
        The networks' width.
    greater_is_better : bool
        False takes the rewards as costs.

    Attributes
    ----------
    model_ : the model it was trained in, whose filter it sees through, and whose device it uses.
    history_ : DataFrame, the learning curve: each iteration's mean imagined reward a step, the
        critic's loss and the policy's entropy.
    actions_ : the action that each column of `predict_proba` stands for.

    Examples
    --------
    >>> from drl.envs import CartPole, Simulator
    >>> data = Simulator(CartPole()).log(100, random_state=0).data
    >>> agent = ActorCritic(n_iterations=1).fit(DeconfoundingModel(1, effort=0.01).fit(data))
    >>> agent.predict_proba(data.observations[:, 0]).shape
    (100, 2)
    """

    network_: Policy
    value_scale_: ValueScale | None
    """None for an agent from a file of version 1, which also has no anchors."""

    def __init__(
        self,
        *,
        n_iterations: int = 800,
        n_rollouts: int = 256,
        horizon: int = 10,
        continuation: float = 0.7,
        discount: float = 0.98,
        trace_decay: float = 0.8,
        entropy: float = 0.2,
        caution: float = 1.0,
        rewards: Literal["expected", "sampled"] = "expected",
        replay: int = 0,
        architecture: Literal["lean", "paper"] = "lean",
        hidden: int = 64,
        learning_rate: float = 0.01,
        greater_is_better: bool = True,
        progress: bool = False,
        random_state: int | None = None,
    ) -> None:
        self.n_iterations = n_iterations
        self.n_rollouts = n_rollouts
        self.horizon = horizon
        self.continuation = continuation
        self.discount = discount
        self.trace_decay = trace_decay
        self.entropy = entropy
        self.caution = caution
        self.rewards = rewards
        self.replay = replay
        self.architecture = architecture
        self.hidden = hidden
        self.learning_rate = learning_rate
        self.greater_is_better = greater_is_better
        self.progress = progress
        self.random_state = random_state

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """The agent of sec. 4.4 and Tables 1–2. The paper gives no discount or learning rate."""
        schedule = {"n_iterations": 1500, "n_rollouts": 1, "horizon": 200, "continuation": 0.0}
        update = {"trace_decay": 0.0, "entropy": 0.0, "rewards": "sampled", "learning_rate": 1e-4}
        preset: dict[str, Any] = schedule | update | {"architecture": "paper", "hidden": 300}
        preset["replay"] = 100_000
        preset["caution"] = 0.0
        return cls(**preset | changes)

    def fit(self, model: SequenceModel) -> Self:
        """Train inside `model`, which stays as it is."""
        self._check(model)
        self.model_ = copy.copy(model)
        world, draws = model.network_, Draws(self.random_state, model.network_.starts.device)
        self.network_ = self._blank(draws).to(draws.device)
        self.history_, self.value_scale_ = Practice(self, world, self.network_, draws).run()
        return self

    @property
    def actions_(self) -> Array:
        coder = self.model_.network_.actions
        return coder.restore(coder.centres)

    def predict(
        self,
        observations: ArrayLike,
        state: Memory = None,
        *,
        episode: ArrayLike | None = None,
        taken: ArrayLike | None = None,
    ) -> tuple[Array, Any]:
        """The best action for each of a batch of raw observations, and the agent's memory.

        Parameters
        ----------
        observations : an array, or a table with the context's columns.
        state : the memory from the last step, with a row for each episode; None at the first.
        episode : a label for each observation. Episodes may then end, begin and change places.
        taken : the actions that were carried out at the last step, if not the agent's own; one
            for each observation. That of a new episode is ignored.
        """
        now = self._situation(observations, state, episode, taken)
        action = self._act(now.state, now.belief)
        return self.model_.network_.actions.restore(action), now.remembered(action, episode)

    def predict_proba(self, observations: ArrayLike, state: Memory = None, **given: Any) -> Array:
        """(n, actions): the policy's probabilities of `actions_`. The arguments are `predict`'s."""
        now = self._situation(observations, state, **given)
        if not isinstance(self.network_, CellPolicy):
            raise ValueError('A Gaussian policy has no probabilities. Use architecture="lean".')
        logits = self.network_.logits(*self._inputs(now.state, now.belief))
        return logits.double().softmax(1).cpu().numpy()

    def predict_value(self, observations: ArrayLike, state: Memory = None, **given: Any) -> Array:
        """(n,): the critic's guess of the discounted rewards to come, in the log's units."""
        now = self._situation(observations, state, **given)
        if self.value_scale_ is None:
            raise ValueError("This agent's file is of version 1, without values. Train it again.")
        world, (slope, level) = self.model_.network_, self.value_scale_
        values = self.network_.value(world.view(now.state, now.belief)).double().cpu().numpy()
        return np.clip(level + slope * values, *world.value_bounds(self.discount))

    def predict_belief(self, observations: ArrayLike, state: Memory = None, **given: Any) -> Array:
        """(n, strata): the chance of each stratum, given the episode so far."""
        now = self._situation(observations, state, **given)
        if now.belief.shape[1]:
            return now.belief.cpu().numpy()
        return self.model_.predict_confounder(observations)

    def replay_log(self, data: Trajectories) -> Array:
        """The agent's action on each row of a log, had it watched that episode so far."""
        check_is_fitted(self, "history_")
        seen = self.model_._fitted(data).layout.observations(data)
        rows, memory, parts = data.first, None, []
        while len(rows):
            taken: Array | None = None if memory is None else data.rows.actions[rows - 1]
            actions, memory = self.predict(seen[rows], memory, taken=taken)
            parts.append((rows, actions))
            going = data.position[rows] + 1 < data.lengths[data.owner[rows]]
            rows, memory = rows[going] + 1, memory[going]
        places, actions = map(np.concatenate, zip(*parts, strict=True))
        return actions[places.argsort()]

    def latent_policy(self, model: SequenceModel) -> Callable[[Tensor], Tensor] | None:
        """The policy on `model`'s states, if they are all that this agent was trained on."""
        check_is_fitted(self, "history_")
        world = self.model_.network_
        if world.belief_size or not world.shares_states(model.network_):
            return None
        return lambda states: self._act(states, world.first_belief(states))

    def _situation(
        self,
        observations: ArrayLike,
        state: Memory,
        episode: ArrayLike | None = None,
        taken: ArrayLike | None = None,
    ) -> Situation:
        check_is_fitted(self, "history_")
        world = self.model_.network_
        if getattr(observations, "shape", ())[:1] == (0,):  # the last episode has ended
            return situation(world, np.zeros((0, *world.observations.shape)), None, None, None)
        return situation(world, self.model_._observations(observations), state, episode, taken)

    def _inputs(self, state: Tensor, belief: Tensor) -> tuple[Tensor, Tensor]:
        world = self.model_.network_
        anchor = anchors(world, state, belief) if self.value_scale_ else torch.zeros(())
        return world.view(state, belief), anchor

    def _act(self, state: Tensor, belief: Tensor) -> Tensor:
        choice = self.network_.choose(*self._inputs(state, belief), None)
        return self.network_.action(choice, self.model_.network_.actions)

    def _blank(self, draws: Draws) -> Policy:
        world, paper = self.model_.network_, self.architecture == "paper"
        size = world.view(world.starts[:1], world.first_belief(world.starts[:1])).shape[1]
        if paper and world.actions.levels is None:
            return GaussianActor(size, 2 * world.actions.size, self.hidden, paper, draws)
        return CellPolicy(size, world.actions.n_cells, self.hidden, paper, draws)

    def _check(self, model: SequenceModel) -> None:
        if not isinstance(model, SequenceModel):
            raise TypeError(
                "An agent trains in a fitted model: pass DeconfoundingModel().fit(data)."
            )
        check_is_fitted(model)
        counts = ("n_iterations", "n_rollouts", "horizon", "hidden")
        require_counts(**{name: getattr(self, name) for name in counts})
        require_counts(0, replay=self.replay)
        check_scalar(
            self.discount, "discount", Real, min_val=0, max_val=1, include_boundaries="left"
        )
        for name in ("trace_decay", "continuation"):
            check_scalar(getattr(self, name), name, Real, min_val=0, max_val=1)
        for name in ("entropy", "caution"):
            check_scalar(getattr(self, name), name, Real, min_val=0)
        require_choice("rewards", self.rewards, "expected", "sampled")
        require_choice("architecture", self.architecture, "lean", "paper")

    def _describe(self) -> dict[str, Any]:
        return {"model": self.model_._header(), "value_scale": self.value_scale_}

    def _tensors(self) -> dict[str, Tensor]:
        return super()._tensors() | {f"model.{k}": t for k, t in self.model_._tensors().items()}

    def _restore(self, fitted: dict[str, Any], tensors: dict[str, Tensor], device: str) -> Policy:
        own = {k.removeprefix("model."): t for k, t in tensors.items() if k.startswith("model.")}
        self.model_ = _MODELS[fitted["model"]["kind"]]._rebuild(fitted["model"], own, device)
        scale = fitted.get("value_scale")
        self.value_scale_ = scale and ValueScale(*scale)
        return self._blank(Draws(0))
