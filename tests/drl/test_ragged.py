"""Endings, gaps and unequal lengths."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from drl import ActorCritic, DeconfoundingModel, Trajectories, context
from drl.draws import Draws
from drl.models.default.checks.diagnostics import ModelDiagnostics
from drl.models.default.mixture.next_code import NextCodeModel, StateVariable
from drl.models.default.selection import Gain
from drl.models.inputs.log_warnings import warn_of_oddities
from drl.models.inputs.steps import STEPS_AT_ONCE, Ragged, blocks

ROLES = {"episode": "id", "step": "t", "action": "a", "outcome": "r"}


def table(lengths, **columns):
    rng, n = np.random.default_rng(0), sum(lengths)
    steps = {"id": np.repeat(np.arange(len(lengths)), lengths), "t": np.arange(n)}
    drawn = {"x": rng.normal(size=n), "a": rng.integers(0, 2, n), "r": rng.normal(size=n)}
    return pd.DataFrame(steps | drawn | columns)


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=8))
def test_sums_and_blocks_match_a_loop(lengths):
    index, values = Ragged(torch.tensor(lengths)), torch.arange(sum(lengths)) % 7.0
    parts = values.split(lengths)
    assert index.total(values).tolist() == [part.sum() for part in parts]
    assert torch.equal(index.total_before(values), torch.cat([p.cumsum(0) - p for p in parts]))
    runs = [lengths[block] for block in blocks(index.lengths)]
    assert [length for run in runs for length in run] == lengths
    assert all(len(run) == 1 or len(run) * max(run) <= STEPS_AT_ONCE for run in runs)


def test_terminal_comes_as_a_column_by_step_or_by_sequence():
    frame = table([2, 1, 2], done=[0, 1, 0, 0, 1])
    data = Trajectories.from_frame(frame[::-1], context=["x"], terminal="done", **ROLES)
    assert data.terminal.tolist() == [True, False, True]
    assert data[[2, 1]].ended.tolist() == [False, True, False]
    assert data.head(1).terminal.tolist() == [False] * 3
    arrays = data.observations, data.actions, data.rewards, data.lengths
    for flags in ([1, 0, 1], [[0, 1], [0, 1], [0, 1]]):
        assert Trajectories(*arrays, terminal=flags).terminal.tolist() == [True, False, True]
    with pytest.raises(ValueError, match="Sequence 2 goes on after step 0"):
        Trajectories(*arrays, terminal=[[0, 1], [0, 0], [1, 0]])
    for done, message in (([1, 0, 0, 0, 1], "Episode '0' has rows after"), ("no", r"\(no\)")):
        with pytest.raises(ValueError, match=message):
            Trajectories.from_frame(frame.assign(done=done), context="x", terminal="done", **ROLES)


def test_one_long_episode_costs_no_padding():
    frame = table([3] * 2000 + [2000])
    tracemalloc.start()
    data = Trajectories.from_frame(frame, context=["x"], **ROLES)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2001 * 2000  # a byte for each padded step
    with pytest.warns(UserWarning, match="endings are ignored"):
        DeconfoundingModel(1, hidden=4, effort=0.003, random_state=0).fit(data).contrast(data, 1, 0)
    assert not {"mask", "observations", "actions", "rewards"} & set(vars(data))


def test_endings_that_are_not_marked_are_noticed():
    frame = table([6] * 300)
    frame = frame[frame.groupby("id").a.cumsum() - frame.a < 2]  # a second 1 ends the episode
    with pytest.warns(UserWarning) as caught:
        data = Trajectories.from_frame(frame, context=["x"], **ROLES)
        DeconfoundingModel(1, hidden=4, effort=0.003, random_state=0).fit(data)
    assert any("seem to end rather than to be cut off" in str(w.message) for w in caught)


@pytest.mark.parametrize(("columns", "warned"), [(["x"], True), (["x", "left"], False)])
def test_endings_at_a_fixed_step_need_that_step_in_the_context(columns, warned, recwarn):
    frame = table([4] * 30, left=[3, 2, 1, 0] * 30).eval("done = left == 0")
    warn_of_oddities(
        Trajectories.from_frame(frame, context=columns, terminal="done", **ROLES),
        learns_endings=True,
    )
    assert ["add the step" in str(w.message) for w in recwarn] == [True] * warned


def test_arrow_text_is_read_and_a_doubled_column_is_refused():
    frame = table([2, 2], ward=list("abab"))
    arrow = frame.convert_dtypes(dtype_backend="pyarrow")
    read = [Trajectories.from_frame(f, context=["x", "ward"], **ROLES) for f in (frame, arrow)]
    np.testing.assert_equal(*(tuple(data.rows) for data in read))
    with pytest.raises(ValueError, match="two columns named 'x'"):
        Trajectories.from_frame(frame[[*frame, "x"]], context=["x"], **ROLES)


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        (np.ones(1000), "Every reward is 1"),
        (np.r_[np.linspace(0, 9, 998), 9999, 9999], "2 of the rewards, such as 9999"),
        (np.r_[np.zeros(999), 1], None),
        (np.random.default_rng(0).lognormal(0, 2, 1000), None),
    ],
)
def test_odd_rewards_warn(rewards, message, recwarn):
    warn_of_oddities(Trajectories(rewards[None], rewards[None], rewards[None]), learns_endings=True)
    assert [message in str(w.message) for w in recwarn] == [True] * bool(message)


def test_a_table_survives_coding():
    frame = pd.DataFrame({"n": [1, 2, 3], "b": [True, False, True], "f": [0.5, np.nan, 1]})
    frame["a=b"], frame["c"] = ["x=1", None, "y"], pd.Categorical([3, 5, 3])
    columns = [context.ContextColumn.of(frame[name]) for name in frame]
    decoded = context.decode(columns, context.encode(columns, frame))
    assert decoded.to_csv() == frame.to_csv()
    assert decoded[["n", "b"]].dtypes.tolist() == [int, bool]


@pytest.mark.filterwarnings("ignore::drl.AssumptionWarning")
def test_gaps_are_carried_imagined_and_tracked_alike():
    frame, rng = table([5] * 200), np.random.default_rng(1)
    frame["ward"] = rng.choice(["a", "b", "c", None], 1000)
    frame["x"] = frame.x.mask(rng.random(1000) < 0.3)
    data = Trajectories.from_frame(frame, context=["x", "ward"], **ROLES)
    model = DeconfoundingModel(1, memory=False, hidden=8, effort=0.1, random_state=0).fit(data)
    states, gaps = model.states(data), np.isnan(data.observations[:, 1:, 0])
    assert np.array_equal(np.diff(states[..., 0]) == 0, gaps)

    shown = []
    model.rollout(data, lambda x: shown.append(x) or 0, 4, random_state=0)
    imagined = np.concatenate(shown[1:])
    assert np.isnan(imagined[:, :2]).mean(0) == pytest.approx([0.3, 0.25], abs=0.08)
    assert set(np.nansum(imagined[:, 1:], 1)) == {0, 1}

    agent, memory = ActorCritic(n_iterations=1, hidden=4).fit(model), None
    for step in range(3):
        memory = agent.predict(frame.iloc[step::5], memory)[1]
    assert memory[:, : states.shape[-1]] == pytest.approx(states[:, 2], abs=1e-5)


def test_draws_follow_the_likelihood():
    """A flag, then two amounts: each given those before it."""
    specs = [
        StateVariable([0], [[0.0], [1.0]], True),
        *(StateVariable([j], None, True) for j in (1, 2)),
    ]
    variables, draws, n = NextCodeModel(specs, 3), Draws(0), 20_000
    outputs = torch.tensor([0.0, 1.0, 0.5, -1.0, 0.0, 0.3]).expand(n, -1)
    links, zeros, ones = draws.normal((4, 4)).requires_grad_(), torch.zeros(n, 3), torch.ones(3)
    codes = variables.draw(
        outputs, links.detach(), codes=zeros, forecast=zeros, usual_change=ones, draws=draws
    )
    assert codes[:, 0].mean() == pytest.approx(1 / (1 + np.exp(-1)), abs=0.01)
    outputs = outputs[:, None].clone().requires_grad_()
    targets = variables.targets(codes, forecast=zeros, usual_change=ones)
    variables.log_likelihood(outputs, links, targets).mean().backward()
    assert max(outputs.grad.sum(0).abs().max(), links.grad.abs().max()) < 0.04


@pytest.mark.parametrize(
    ("scores", "count", "words"),
    [([9, 0.2], 2, None), ([9, 1.6], 2, "3 predict"), ([2.4, 0], 2, "2 predict"), ([9], 2, "more")],
)
def test_a_close_choice_of_strata_is_called_unclear(scores, count, words):
    trials = tuple(Gain(score, 1.0) for score in scores)
    unclear = ModelDiagnostics(count, 9.0, 1.0, 0.9, (), trials).unclear
    assert unclear is None if words is None else words in unclear
