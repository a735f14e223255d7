import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from cme import PolicyEvaluator, TreatmentEffect
from evaluation.simulated.discrete import Rough

world = Rough(seed=1)
log = world.draw(1500, 1)
frame = log.X.assign(y=log.y, action=log.action, user=np.arange(1500) // 3)


def results(table):
    evaluator = PolicyEvaluator("kernel", random_state=0)
    evaluator.fit(table[list(log.X)], table.y, table.action, groups=table.user)
    estimate = evaluator.evaluate(world.target)
    return estimate.value, estimate.stderr, estimate.distribution.cdf(2), evaluator.compare(1).value


def test_partitions_agree_with_memory():
    assert results(dd.from_pandas(frame, npartitions=5)) == pytest.approx(results(frame), abs=1e-6)


def test_empty_partitions_and_the_default_scheduler():
    table = dd.from_pandas(frame, npartitions=5)
    kept = [t[(t.user < 100) | (t.user > 250)] for t in (table, frame)]
    effects = [TreatmentEffect(random_state=0).fit(t[list(log.X)], t.y, t.action > 1) for t in kept]
    assert effects[0].effect_.value == pytest.approx(effects[1].effect_.value, abs=1e-6)
    pd.testing.assert_frame_equal(*(e.subgroups("segment").to_frame() for e in effects), atol=1e-5)


def test_rows_in_another_order_are_refused():
    table = dd.from_pandas(frame, npartitions=4)
    moved = dd.from_pandas(frame.sample(frac=1, random_state=0), npartitions=3, sort=False)
    with pytest.raises(ValueError, match="different orders"):
        PolicyEvaluator("kernel").fit(moved[["x0"]], table.y, table.action)
    evaluator = PolicyEvaluator("kernel").fit(moved[["x0"]], moved.y, moved.action)
    with pytest.raises(ValueError, match="X and policy disagree"):
        evaluator.evaluate(frame.action)


def test_a_policy_that_reads_other_rows_warns():
    table = dd.from_pandas(frame.sort_values("x0", ignore_index=True), npartitions=4)
    evaluator = PolicyEvaluator("kernel").fit(table[["x0"]], table.y, table.action)
    with pytest.warns(UserWarning, match="same rows different answers"):
        evaluator.evaluate(lambda X: (X.x0 > X.x0.median()).astype(int))
    with warnings.catch_warnings(action="error"):
        evaluator.evaluate(lambda X: pd.get_dummies((X.x0 > 0.5).astype(int), dtype=float))


def test_an_infinite_value_is_placed_in_the_whole_table():
    broken = frame.assign(x0=frame.x0.mask(frame.index == 1400, np.inf))
    table = dd.from_pandas(broken, npartitions=5).reset_index(drop=True)
    with pytest.raises(ValueError, match="'x0' of X is infinite in row 1400"):
        PolicyEvaluator().fit(table[["x0"]], table.y, table.action)
