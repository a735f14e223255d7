"""Bad tables, and logs that cannot answer."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cme import SequentialEvaluator
from cme.data.given import Given
from cme.data.timeline import Chronology
from cme.designs.sequential.log import Course, EpisodeLog
from cme.errors import InputError


def walks(n=150, length=5, logger=lambda x, rng: rng.integers(2, size=len(x)), seed=0):
    """Action 1 pays 1 and moves the state up."""
    rng, rows = np.random.default_rng(seed), []
    x, names = rng.normal(size=n), [f"stay {i}" for i in range(n)]
    for step in range(length):
        a = logger(x, rng)
        y = a + 0.5 * x + 0.3 * rng.normal(size=n)
        rows.append(pd.DataFrame({"x": x, "a": a, "y": y, "episode": names, "step": step}))
        x = 0.5 * x + 0.5 * a + 0.5 * rng.normal(size=n)
    return pd.concat(rows, ignore_index=True).assign(done=False)


def fit(table, context=("x",), extra=(), **parameters):
    more = {role: table[role] for role in extra}
    return SequentialEvaluator(random_state=0, **parameters).fit(
        table[list(context)], table.y, table.a, table.episode, table.step, table.done, **more
    )


TABLE = walks()
AT = (TABLE.episode == "stay 7") & (TABLE.step == 2)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.assign(step=TABLE.step - AT), "'stay 7' repeats step 1"),
        (TABLE.assign(done=AT), "'stay 7' has rows after its terminal one at step 2"),
        (TABLE.assign(step=TABLE.step + 5 * (TABLE.step > 0)), "skips from step 0 to step 6"),
        (TABLE.assign(done=2 * AT), "terminal holds 2"),
        (TABLE.assign(done="no"), "terminal .*not a finite number"),
        (TABLE.assign(step=TABLE.step.mask(AT)), "step is not a finite number in row 307"),
        (TABLE.assign(episode=TABLE.index), "Every episode has one row"),
        (TABLE.assign(y=TABLE.y.mask(AT)), "row 307 .* Give every step its reward"),
        (TABLE.assign(episode=0, step=TABLE.index), "names 1 episodes"),
        (TABLE.assign(sample_weight=1 + AT), "sample_weight changes within episode 'stay 7'"),
        (TABLE.assign(groups=TABLE.step), "groups changes within episode"),
    ],
)
def test_a_bad_table_is_refused(table, message):
    with pytest.raises(InputError, match=message):
        fit(table, extra={"groups", "sample_weight"} & set(table), horizon=3)


@pytest.mark.parametrize(
    "bad", [{"horizon": 0}, {"horizon": 2.5}, {"discount": 1.1}, {"discount": np.nan}]
)
def test_a_bad_horizon_is_refused(bad):
    with pytest.raises(InputError, match=f"{next(iter(bad))} must"):
        fit(TABLE, **bad)


def test_steps_may_be_months():
    months = pd.date_range("2024-01-01", periods=5, freq="MS")[TABLE.step]
    assert np.array_equal(
        Chronology.check(TABLE.episode, months, None).step, np.tile(range(5), 150)
    )


def test_one_long_episode_does_not_set_the_horizon():
    long = walks(1, 100).assign(episode="long")
    table = pd.concat([TABLE, long])
    time = Chronology.check(table.episode, table.step, None)
    assert time.horizon(None) == 5


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(1, 4), st.booleans()), min_size=10, max_size=12),
    st.floats(0, 1),
    st.integers(0, 99),
)
def test_any_shuffle_is_sorted_and_every_return_is_within_bounds(shapes, discount, seed):
    rng, shapes = np.random.default_rng(seed), [*shapes, (4, False)]
    rows = [(e, s, ends and s == n - 1) for e, (n, ends) in enumerate(shapes) for s in range(n)]
    episode, step, terminal = rng.permutation(rows).T
    y = rng.normal(size=len(rows))
    log = EpisodeLog.check(
        rng.normal(size=len(y)),
        Given(y, 0 * step),
        Course(episode, step, terminal),
        action_type="auto",
        horizon=4,
        seed=0,
        device=None,
    )
    assert np.array_equal(np.c_[episode, step, terminal][log.timeline.order], rows)
    bounds, returns = log.bounds(discount), np.bincount(episode, log.reward * discount**step)
    left = np.where(log.terminal[log.timeline.last_places], log.horizon, log.timeline.lengths)
    assert np.all((bounds.low[left] - 1e-9 <= returns) & (returns <= bounds.high[left] + 1e-9))


@pytest.mark.filterwarnings("error")
def test_a_sound_log_draws_no_warning():
    diagnostics = fit(TABLE).evaluate(1).diagnostics
    assert diagnostics.reliable and not diagnostics.warnings and len(diagnostics.notes) == 1


def test_a_horizon_beyond_the_log_warns():
    with pytest.warns(UserWarning, match="longer than the logged episodes support"):
        assert not fit(TABLE, horizon=12).evaluate(1).diagnostics.reliable


@pytest.mark.parametrize("state_part", [0, 5])
def test_rewards_logged_one_row_late_warn(state_part):
    late = TABLE.groupby("episode").y.shift(fill_value=0) + state_part * TABLE.x
    with pytest.warns(UserWarning, match="one row late"):
        assert not fit(TABLE.assign(y=late)).evaluate(1).diagnostics.reliable


def test_a_state_left_out_of_the_context_warns():
    trait = pd.factorize(TABLE.episode)[0] % 2
    table = TABLE.assign(y=TABLE.y + trait, trait=trait)
    with pytest.warns(UserWarning, match="previous row helps to predict"):
        assert fit(table, history="none").memory_ > 0.2
    assert fit(table, ["x", "trait"]).memory_ == 0


def test_the_action_in_the_context_warns():
    with pytest.warns(UserWarning, match="'copy' of the context is the action itself"):
        evaluator = fit(TABLE.assign(copy=TABLE.a), ["x", "copy"])
    assert not evaluator.evaluate(1).diagnostics.reliable


def test_a_drift_with_the_step_warns():
    with pytest.warns(UserWarning) as caught:
        fit(TABLE.assign(y=TABLE.y + TABLE.step / 2), history="none")
    assert any("Add the step to the context" in str(each.message) for each in caught)


def test_the_step_where_a_policy_leaves_the_log_is_named():
    table = walks(300, logger=lambda x, rng: rng.integers(2, size=len(x)) * (x < 0.5))
    evaluator = fit(table)
    leaving = evaluator.evaluate(1)
    assert "no_overlap" in leaving.diagnostics.codes
    assert leaving.steps.unsupported_share[0] == pytest.approx(0.31, abs=0.06)
    assert evaluator.evaluate(lambda X: (X.x < 0.3) * 1).diagnostics.reliable


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (TABLE.y, "holds its own row's reward"),
        (np.exp(TABLE.y), "holds its own row's reward"),
        (TABLE.groupby("episode").y.cumsum(), "holds its own row's reward"),
        (TABLE.groupby("episode").y.transform("sum"), "tells .* its return"),
    ],
)
def test_a_column_recorded_after_the_action_is_flagged(column, message):
    with pytest.warns(UserWarning, match=f"'leak' of the context {message}"):
        found = fit(TABLE.assign(leak=column), ("x", "leak"), history="none").compare(1, 0)
    assert "outcome_in_context" in found.diagnostics.codes and not found.reliable


def test_a_column_that_says_who_will_leave_is_flagged():
    last_step = np.random.default_rng(0).geometric(0.15, 150)[TABLE.index % 150]
    table = TABLE.assign(done=TABLE.step == last_step, left=np.where(last_step < 5, "yes", "no"))
    with pytest.warns(UserWarning, match="'left' of the context tells .* whether it will end"):
        found = fit(table[table.step <= last_step], ("x", "left"), history="none").evaluate(1)
    assert "outcome_in_context" in found.diagnostics.codes


@pytest.mark.parametrize("response", [0.0, 1.5])
def test_a_state_that_pays_its_own_level_is_no_leak(response):
    table = walks(300, logger=lambda x, rng: 1 * (response * x > rng.logistic(size=len(x))))
    found = fit(table.assign(y=table.x), history="none").compare(1, 0)
    truth = sum(1 - 0.5**step for step in range(5))
    assert found.reliable and abs(found.value - truth) < 3 * found.stderr


@pytest.mark.parametrize("response", [0.0, -1.5])
def test_the_next_state_is_a_leak_and_the_previous_one_is_not(response):
    table = walks(200, 6, logger=lambda x, rng: 1 * (response * x > rng.logistic(size=len(x))))
    by_episode = table.groupby("episode").x
    table = table.assign(then=by_episode.shift(-1).astype("float32"), lag=by_episode.shift())
    table = table[table.step < 5]
    with pytest.warns(UserWarning, match="'then' of the context holds the next row's 'x'"):
        leaked = fit(table, ("lag", "x", "then"), history="none").compare(1, 0)
    assert "outcome_in_context" in leaked.diagnostics.codes and not leaked.reliable
    lagged = fit(table, ("lag", "x"), history="none").compare(1, 0)
    assert "outcome_in_context" not in lagged.diagnostics.codes


def test_a_next_state_that_no_action_moves_is_told_by_its_name():
    price = np.random.default_rng(0).normal(size=len(TABLE) + 150)
    table = TABLE.assign(price=price[:-150], next_price=price[150:], forecast=price[150:])
    with pytest.warns(UserWarning, match="'next_price' of the context holds the next row's"):
        fit(table, ("x", "price", "next_price"), history="none")
    assert fit(table, ("x", "price", "forecast"), history="none").evaluate(1).reliable


def test_earlier_rewards_are_no_leak():
    by_episode = TABLE.groupby("episode").y
    table = TABLE.assign(last=by_episode.shift(fill_value=0), so_far=by_episode.cumsum() - TABLE.y)
    found = fit(table, ("x", "last", "so_far"), history="none").evaluate(1)
    assert "outcome_in_context" not in found.diagnostics.codes


@pytest.mark.filterwarnings("ignore:The outcome")
@pytest.mark.parametrize(
    ("reward", "code"),
    [
        (lambda rng, n: 1.0 * (rng.random(n) < 0.004), "few_events"),
        (lambda rng, n: rng.pareto(0.8, n), "heavy_tail"),
        (lambda rng, n: (rng.random(n) < 0.1) - 0.01 * rng.random(n), None),
    ],
)
def test_a_return_that_hangs_on_a_few_rewards_is_unreliable(reward, code):
    table = TABLE.assign(y=reward(np.random.default_rng(0), len(TABLE)))
    found = fit(table, history="none").evaluate(1)
    assert found.reliable if code is None else code in found.diagnostics.codes
