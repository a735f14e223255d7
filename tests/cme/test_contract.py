"""What every estimator and every result promises."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from cme import CounterfactualMeanEmbedding, PolicyEvaluator, PolicyLearner, TreatmentEffect
from evaluation import Baseline

rng = np.random.default_rng(0)
X = pd.DataFrame({"<b>$x$": rng.normal(size=200), "kind": rng.choice(["a", "b"], 200)})
action = rng.choice(["<i>\x1b[31m", "plain"], 200)
y = X.iloc[:, 0] + rng.normal(size=200)

USES = [
    (PolicyEvaluator(), (action,), lambda e: e.evaluate("plain").distribution.sample(3)),
    (TreatmentEffect(), (action,), lambda e: [e.effect_.value, e.test().pvalue]),
    (PolicyLearner(), (action,), lambda e: e.predict_proba(X)),
    (CounterfactualMeanEmbedding(rank=20), (), lambda e: e.predict(X)),
    (Baseline(), (action,), lambda e: e.evaluate("plain").value),
]


@pytest.mark.parametrize(
    ("estimator", "more", "use"), USES, ids=[type(u[0]).__name__ for u in USES]
)
def test_estimators_clone_pickle_and_repeat(estimator, more, use):
    estimator, state = clone(estimator).set_params(random_state=1), np.random.get_state()[1].copy()  # noqa: NPY002
    with pytest.raises(NotFittedError):
        use(estimator)
    parameters = estimator.get_params()
    assert estimator.fit(X, y, *more) is estimator and estimator.get_params() == parameters
    expected = use(estimator)
    np.testing.assert_array_equal(use(pickle.loads(pickle.dumps(estimator))), expected)
    np.testing.assert_array_equal(use(clone(estimator).fit(X, y, *more)), expected)
    np.testing.assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


def test_results_print_and_convert():
    evaluator = PolicyEvaluator("kernel", random_state=0).fit(X, y, action)
    estimate = evaluator.evaluate("<i>\x1b[31m")
    curve = PolicyEvaluator("kernel").fit(X, y, rng.normal(size=200)).dose_response([0, 1])
    many = evaluator.evaluate_many({a: a for a in evaluator.actions_})
    results = [estimate, estimate.diagnostics, estimate.distribution, estimate.sensitivity()]
    for result in [*results, evaluator.test("plain"), curve, many]:
        assert json.loads(json.dumps(result.to_dict(), allow_nan=False))
        assert len(result.to_frame())
        assert "\x1b" not in repr(result)
        assert "<i>" not in result._repr_html_() and "<b>$" not in result._repr_html_()
    assert pickle.loads(pickle.dumps(estimate)).interval() == estimate.interval()


def test_an_estimate_outlives_a_refit():
    evaluator = PolicyEvaluator("kernel", random_state=0).fit(X, y, action)
    estimate = evaluator.evaluate("plain")
    evaluator.fit(X, y + 100, action)
    assert abs(estimate.distribution.quantile(0.5)) < 1


def test_importing_cme_loads_nothing_heavy():
    code = "import sys, cme; print({'matplotlib', 'torch', 'dask'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
