"""The actor-critic of the paper's sec. 3.5, trained inside a fitted model."""

from __future__ import annotations

import copy
from collections.abc import Callable
from numbers import Real
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from drl.agent.memory import AgentState, Memory, observe
from drl.agent.policies import CellPolicy, GaussianActor, PolicyNetwork, reference_logits
from drl.agent.training import AgentTraining, ValueScale
from drl.arguments import require_choice, require_counts
from drl.draws import Draws
from drl.models import DeconfoundingModel, PaperModel, SequenceModel
from drl.models.default.without_log import without_log
from drl.storage import Stored
from drl.trajectories import Array, Trajectories

_MODELS = {kind.__name__: kind for kind in (DeconfoundingModel, PaperModel)}
_MODEL_PREFIX = "model."  # of the model's tensors, in an agent's file


class ActorCritic(Stored):
    """Learns by the policy gradient (eq. 21) on a model's rollouts, paid by its do-reward.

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
    annotations_ : a dictionary of JSON's types, for your own use. It is saved with the agent.

    Examples
    --------
    >>> from drl.envs import CartPole, Simulator
    >>> data = Simulator(CartPole()).log(100, random_state=0).data
    >>> agent = ActorCritic(n_iterations=1).fit(DeconfoundingModel(1, effort=0.01).fit(data))
    >>> agent.predict_proba(data.observations[:, 0]).shape
    (100, 2)
    """

    network_: PolicyNetwork
    value_scale_: ValueScale
    """Turns the critic's output into the log's units."""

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
        preset: dict[str, Any] = {
            "n_iterations": 1500,
            "n_rollouts": 1,
            "horizon": 200,
            "continuation": 0.0,
            "trace_decay": 0.0,
            "entropy": 0.0,
            "caution": 0.0,
            "rewards": "sampled",
            "replay": 100_000,
            "architecture": "paper",
            "hidden": 300,
            "learning_rate": 1e-4,
        }
        return cls(**preset | changes)

    def fit(self, model: SequenceModel) -> Self:
        """Train inside `model`, which stays as it is."""
        self._check(model)
        self.model_ = copy.copy(model)
        self.model_.__dict__.pop("data_", None)
        self.annotations_: dict[str, Any] = {}
        draws = Draws(self.random_state, model.network_.device)
        self.network_ = self._untrained(draws).to(draws.device)
        training = AgentTraining(self, world=model.network_, policy=self.network_, draws=draws)
        self.history_, self.value_scale_ = training.run()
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
        now = self._observe(observations, state, episode=episode, taken=taken)
        action = self._best_action(now.state, now.belief)
        return self.model_.network_.actions.restore(action), now.as_memory(action, episode)

    def predict_proba(self, observations: ArrayLike, state: Memory = None, **given: Any) -> Array:
        """(n, actions): the policy's probabilities of `actions_`. The arguments are `predict`'s."""
        now = self._observe(observations, state, **given)
        world = self.model_.network_
        probabilities = self.network_.probabilities(
            world.agent_inputs(now.state, now.belief),
            reference_logits(world, now.state, now.belief),
        )
        return probabilities.cpu().numpy()

    def predict_value(self, observations: ArrayLike, state: Memory = None, **given: Any) -> Array:
        """(n,): the critic's guess of the discounted rewards to come, in the log's units."""
        now = self._observe(observations, state, **given)
        world, scale = self.model_.network_, self.value_scale_
        outputs = self.network_.value(world.agent_inputs(now.state, now.belief))
        low, high = world.value_bounds(self.discount)
        return np.clip(scale.level + scale.slope * outputs.double().cpu().numpy(), low, high)

    def predict_belief(self, observations: ArrayLike, state: Memory = None, **given: Any) -> Array:
        """(n, strata): the chance of each stratum, given the episode so far."""
        now = self._observe(observations, state, **given)
        if now.belief.shape[1]:
            return now.belief.cpu().numpy()
        return self.model_.predict_confounder(observations)

    def replay_log(self, data: Trajectories) -> Array:
        """The agent's action on each row of a log, had it watched that episode so far."""
        check_is_fitted(self, "history_")
        observations = self.model_._fitted(data).layout.observations(data)
        return self.replay_rows(observations, data.lengths, taken=data.rows.actions)

    def replay_rows(self, observations: ArrayLike, lengths: ArrayLike, taken: ArrayLike) -> Array:
        """The agent's action on each row of some episodes, given their earlier rows.

        Parameters
        ----------
        observations : an array or a table, with one episode after another, each in time order.
        lengths : the rows of each episode.
        taken : the action that was carried out on each row, or None for the agent's own.
        """
        check_is_fitted(self, "history_")
        observations = self.model_._checked_observations(observations)
        lengths, carried_out = np.asarray(lengths), np.array(taken, object)
        if not lengths.sum() == len(observations) == len(carried_out) or lengths.min() < 1:
            raise ValueError("lengths must add up to the rows of observations and of taken.")
        is_own = pd.isna(carried_out).reshape(len(carried_out), -1).any(1)
        ends = lengths.cumsum()
        rows, memory = ends - lengths, None
        visited, actions = [], []
        while len(rows):
            last: Array | None = None if memory is None else carried_out[rows - 1]
            chosen, memory = self.predict(observations[rows], memory, taken=last)
            carried_out[rows[is_own[rows]]] = chosen[is_own[rows]]
            visited.append(rows)
            actions.append(chosen)
            goes_on = rows + 1 < ends
            rows, ends, memory = rows[goes_on] + 1, ends[goes_on], memory[goes_on]
        return np.concatenate(actions)[np.concatenate(visited).argsort()]

    def supported(self, observations: ArrayLike) -> Array:
        """(n,): whether each observation lies within the logged range, and has gaps only in
        columns where the log had some. Elsewhere the agent is guessing."""
        check_is_fitted(self, "history_")
        checked, world = self.model_._checked_observations(observations), self.model_.network_
        if world.layout.images:
            return np.ones(len(checked), bool)
        values = torch.tensor(checked, dtype=torch.float64, device=world.device)
        new_gaps = values.isnan()
        new_gaps[:, [j for span in world.layout.gaps for j in span]] = False
        return ~(world.observations.scaler.beyond(values) | new_gaps).any(1).cpu().numpy()

    def without_log(self) -> Self:
        """A copy that acts the same, and holds no logged row: for a file that others will get.

        Its model can no longer imagine episodes, give contrasts or train an agent.
        """
        check_is_fitted(self, "history_")
        if not isinstance(self.model_, DeconfoundingModel):
            raise TypeError("Only the agent of a DeconfoundingModel can do without its log.")
        other = copy.copy(self)
        other.model_ = copy.copy(self.model_)
        other.model_.network_ = without_log(self.model_.network_)
        return other

    def latent_policy(self, model: SequenceModel) -> Callable[[Tensor], Tensor] | None:
        """A function from `model`'s states to the agent's encoded actions.

        It is None unless those states mean what they did in the agent's own model, and the agent
        needs no belief beside them.
        """
        check_is_fitted(self, "history_")
        world = self.model_.network_
        if world.belief_size or not world.shares_states(model.network_):
            return None
        return lambda states: self._best_action(states, world.first_belief(states))

    def _observe(
        self,
        observations: ArrayLike,
        memory: Memory,
        *,
        episode: ArrayLike | None = None,
        taken: ArrayLike | None = None,
    ) -> AgentState:
        """The state and the belief of each episode, from `predict`'s arguments."""
        check_is_fitted(self, "history_")
        world = self.model_.network_
        if getattr(observations, "shape", ())[:1] == (0,):  # the last episode has ended
            return observe(world, np.zeros((0, *world.observations.shape)), memory=None)
        checked = self.model_._checked_observations(observations)
        return observe(world, checked, memory=memory, episode=episode, taken=taken)

    def _best_action(self, state: Tensor, belief: Tensor) -> Tensor:
        """(n, action size): the policy's likeliest action, encoded."""
        world = self.model_.network_
        inputs, reference = (
            world.agent_inputs(state, belief),
            reference_logits(world, state, belief),
        )
        return self.network_.action(self.network_.choose(inputs, reference, None), world.actions)

    def _untrained(self, draws: Draws) -> PolicyNetwork:
        """The networks that the parameters ask for, with random weights."""
        world, paper = self.model_.network_, self.architecture == "paper"
        gaussian = paper and world.actions.levels is None
        any_state = world.starts[:1]
        return (GaussianActor if gaussian else CellPolicy)(
            input_size=world.agent_inputs(any_state, world.first_belief(any_state)).shape[1],
            actor_outputs=2 * world.actions.size if gaussian else world.actions.n_cells,
            hidden=self.hidden,
            paper_architecture=paper,
            draws=draws,
        )

    def _check(self, model: SequenceModel) -> None:
        """Refuse anything but a fitted model, and bad settings."""
        if not isinstance(model, SequenceModel):
            raise TypeError(
                "An agent trains in a fitted model: pass DeconfoundingModel().fit(data)."
            )
        model._simulator()
        counts = ("n_iterations", "n_rollouts", "horizon", "hidden")
        require_counts(**{name: getattr(self, name) for name in counts})
        require_counts(least=0, replay=self.replay)
        check_scalar(
            self.discount, "discount", Real, min_val=0, max_val=1, include_boundaries="left"
        )
        for name in ("trace_decay", "continuation"):
            check_scalar(getattr(self, name), name, Real, min_val=0, max_val=1)
        for name in ("entropy", "caution"):
            check_scalar(getattr(self, name), name, Real, min_val=0)
        require_choice("rewards", self.rewards, ["expected", "sampled"])
        require_choice("architecture", self.architecture, ["lean", "paper"])

    def _describe(self) -> dict[str, Any]:
        return {
            "model": self.model_._header(),
            "value_scale": self.value_scale_,
            "annotations": self.annotations_,
        }

    def _tensors(self) -> dict[str, Tensor]:
        of_model = {_MODEL_PREFIX + name: t for name, t in self.model_._tensors().items()}
        return super()._tensors() | of_model

    def _restore(
        self, fitted: dict[str, Any], tensors: dict[str, Tensor], device: str
    ) -> PolicyNetwork:
        of_model = {
            name.removeprefix(_MODEL_PREFIX): tensor
            for name, tensor in tensors.items()
            if name.startswith(_MODEL_PREFIX)
        }
        self.model_ = _MODELS[fitted["model"]["kind"]]._rebuild(fitted["model"], of_model, device)
        self.value_scale_ = ValueScale._make(fitted["value_scale"])
        self.annotations_ = fitted.get("annotations", {})
        return self._untrained(Draws(0))
