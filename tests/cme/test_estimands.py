"""Whom an effect is for, and the table that shows how alike the arms are."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from cme import TreatmentEffect


def study(spread, n=8000, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    e, tau = expit(spread * x - 1), 1 + x
    t = rng.random(n) < e
    return x, t, x + t * tau + 0.5 * rng.normal(size=n), e, tau


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("estimand", ["att", "atc", "overlap"])
def test_each_estimand_is_its_weighted_mean(estimand, known):
    x, t, y, e, tau = study(1)
    truth = np.average(tau, weights={"att": e, "atc": 1 - e, "overlap": e * (1 - e)}[estimand])
    propensity = np.where(t, e, 1 - e) if known else None
    found = TreatmentEffect(estimand, random_state=0).fit(x, y, t, propensity).effect_
    assert found.reliable and abs(found.value - truth) < 3 * found.stderr < 0.1


def test_poor_overlap_offers_an_estimand_that_answers():
    x, t, y, e, tau = study(6)
    whole = TreatmentEffect(random_state=0).fit(x, y, t).effect_
    assert not whole.reliable and "other_estimand" in whole.diagnostics.codes
    found = TreatmentEffect("overlap", random_state=0).fit(x, y, t).effect_
    assert found.reliable
    assert abs(found.value - np.average(tau, weights=e * (1 - e))) < 3 * found.stderr < 0.15


def test_balance_is_between_the_arms():
    x, t, y, e, _ = study(0.6, 3000)
    X = pd.DataFrame({"x": x, "sex": np.where(x[::-1] > 0, "f", "m"), "bmi": np.nan})
    X.loc[::2, "bmi"] = 25 + x[1::2]
    effect = TreatmentEffect(random_state=0).fit(X, y, t)
    table = effect.balance()
    pooled = np.sqrt((x[t].var() + x[~t].var()) / 2)
    assert table.loc["x", "smd_before"] == pytest.approx((x[t].mean() - x[~t].mean()) / pooled)
    assert list(table.index) == ["x", "sex=f", "sex=m", "bmi", "bmi is missing"]
    assert table.loc["bmi", "n_treated"] == t[::2].sum() and table.smd_after.abs().max() < 0.05
    scores = effect.propensities()
    assert np.array_equal(scores.arm, t) and np.abs(scores.propensity - e).mean() < 0.03
