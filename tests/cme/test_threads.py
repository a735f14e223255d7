"""BLAS runs on one thread while the library works, and gets its threads back."""

import os
import platform
import subprocess
import sys
import threading

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from threadpoolctl import ThreadpoolController

from cme import PolicyLearner, TreatmentEffect
from cme.compute.blocks import beside, map_blocks, one_blas_thread
from cme.compute.cholesky import Cholesky
from cme.data.table import as_table

BLAS = ThreadpoolController().select(user_api="blas")
pytestmark = pytest.mark.skipif(not BLAS.lib_controllers, reason="this BLAS cannot be limited")


def threads():
    return max(library.num_threads for library in BLAS.lib_controllers)


@pytest.fixture(autouse=True)
def two_threads():
    with BLAS.limit(limits=2):
        yield


def test_holders_may_leave_in_any_order():
    first, second = one_blas_thread(), one_blas_thread()
    assert first.__enter__() == second.__enter__() == 2
    first.__exit__(None, None, None)
    assert threads() == 1
    second.__exit__(None, None, None)
    assert threads() == 2


def test_the_cores_still_work_while_blas_is_held():
    both = threading.Barrier(2, timeout=30)
    with one_blas_thread():
        assert sorted(map_blocks(lambda _: both.wait(), [0, 1])) == [0, 1]
        assert beside(both.wait, both.wait) in (0, 1)


def test_an_error_beside_the_main_work_is_raised():
    with pytest.raises(ZeroDivisionError):
        beside(list, lambda: 1 / 0)
    assert threads() == 2


def test_no_solve_of_an_effect_or_a_rule_runs_on_blas_threads(monkeypatch):
    seen, factor = set(), Cholesky.__init__

    def spy(*arguments, **more):
        seen.add(threads())
        factor(*arguments, **more)

    monkeypatch.setattr(Cholesky, "__init__", spy)
    rng = np.random.default_rng(0)
    X, t = rng.normal(size=(400, 3)), rng.integers(2, size=400)
    y = t * X[:, 0] + rng.normal(size=400)
    PolicyLearner(random_state=0).fit(X, y, t).ranking()
    fitted = TreatmentEffect(random_state=0).fit(X, y, t)
    fitted.effect_.sensitivity(), fitted.quantile_effects([0.5]), fitted.test()
    fitted.predict_interval(X), fitted.heterogeneity(), fitted.ranking()
    assert seen == {1} and threads() == 2


FAULTS = """
import resource
import time
import numpy as np
from cme.compute import allocator

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(100):
        np.ones(2**18)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

with allocator.reusing_memory():
    inside = faults()
between_tasks = faults()
time.sleep(1.5 * allocator.IDLE_SECONDS)
print(inside, between_tasks, faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_a_dask_worker_reuses_memory_until_it_is_idle():
    as_a_worker = os.environ | {"MALLOC_TRIM_THRESHOLD_": "65536"}
    printed = subprocess.check_output([sys.executable, "-c", FAULTS], env=as_a_worker)
    inside, between_tasks, when_idle = map(int, printed.split())
    assert 10 * max(inside, between_tasks) < when_idle


def test_a_dask_task_holds_blas_to_one_thread():
    table = as_table(dd.from_pandas(pd.DataFrame({"x": np.arange(8.0)}), npartitions=2))
    with dask.config.set(scheduler="synchronous"):
        seen = table.source.run(lambda *_: [threads()], {}, size=4, backend=None)
    assert seen == [1, 1] and threads() == 2
