import os

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

from cme import PolicyEvaluator, TreatmentEffect
from evaluation.simulated.discrete import Rough

world = Rough(seed=1)
log = world.draw(1500, 1)
frame = log.X.assign(y=log.y, action=log.action, user=np.arange(1500) // 3)


def results(table, policy=world.target):
    evaluator = PolicyEvaluator("kernel", random_state=0)
    evaluator.fit(table[list(log.X)], table.y, table.action, groups=table.user)
    estimate = evaluator.evaluate(policy)
    return estimate.value, estimate.stderr, estimate.distribution.cdf(2), evaluator.compare(1).value


def test_two_workers_agree_with_memory_and_survive_the_loss_of_one(tmp_path):
    caller, marker = os.getpid(), tmp_path / "lost"

    def fatal_once(X, target=world.target):
        if os.getpid() != caller and not marker.exists():
            marker.touch()
            os._exit(1)
        return target(X)

    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster):
        found = results(dd.from_pandas(frame, npartitions=5), fatal_once)
    assert marker.exists()
    assert found == pytest.approx(results(frame), abs=1e-6)


def test_empty_partitions_and_the_default_scheduler():
    table = dd.from_pandas(frame, npartitions=5)
    kept = [t[(t.user < 100) | (t.user > 250)] for t in (table, frame)]
    effects = [TreatmentEffect(random_state=0).fit(t[list(log.X)], t.y, t.action > 1) for t in kept]
    assert effects[0].effect_.value == pytest.approx(effects[1].effect_.value, abs=1e-6)
    pd.testing.assert_frame_equal(*(e.subgroups("segment").to_frame() for e in effects), atol=1e-5)
