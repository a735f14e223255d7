"""The rows with no label are a subgroup of their own."""

import numpy as np
import pandas as pd
import pytest

from cme import InstrumentalEffect, SurvivalEffect, TreatmentEffect

N = 900
rng = np.random.default_rng(0)
CODE, TREATED = rng.integers(3, size=N), rng.integers(2, size=N)
Y = (1 + CODE) * TREATED + 0.1 * rng.normal(size=N)
X = pd.DataFrame({"tier": np.array(["a", "b", None])[CODE], "odd": np.arange(N) % 2 == 1})
DAYS = pd.to_datetime(["2024-01-01", "2024-02-01", None])


@pytest.fixture(scope="module")
def effect():
    return TreatmentEffect(random_state=0).fit(X, Y, TREATED)


def values(estimates):
    return [each.value for each in estimates.values()]


@pytest.mark.parametrize(
    ("by", "names"),
    [
        ("tier", ["a", "b"]),
        (list(X.tier), ["a", "b"]),
        (X.tier.mask(X.odd & X.tier.isna(), "(missing)"), ["a", "b"]),
        (np.array([2, 10, np.nan])[CODE], [2, 10]),
        (pd.array([False, True, None], "boolean")[CODE], [False, True]),
        (pd.array([2, 10, None], "int64[pyarrow]")[CODE], [2, 10]),
        (pd.Categorical(["low", "high", None], ["low", "no", "high"], True)[CODE], ["low", "high"]),
        (pd.cut(CODE, [-1, 0, 1]), [pd.Interval(-1, 0), pd.Interval(0, 1)]),
        (DAYS[CODE], list(DAYS[:2])),
    ],
)
def test_the_gaps_come_last_and_the_other_labels_keep_their_type_and_order(effect, by, names):
    found = effect.subgroups(by)
    assert list(found) == [*names, "(missing)"]
    assert values(found) == pytest.approx([1, 2, 3], abs=0.05)
    assert found[names[1]].value == values(found)[1]


def test_a_gap_in_one_of_several_columns(effect):
    found = effect.subgroups(["tier", "odd"])
    assert values(found) == pytest.approx([1, 1, 2, 2, 3, 3], abs=0.08)
    assert list(found)[-1] == "tier=(missing), odd=True"


def test_a_column_of_gaps_alone_is_the_whole(effect):
    assert effect.subgroups(np.full(N, np.nan))["(missing)"].value == pytest.approx(2, abs=0.1)


def test_the_other_designs():
    survival = SurvivalEffect(4.5, random_state=0).fit(X, 2 + Y, np.ones(N, bool), TREATED)
    instrument = InstrumentalEffect(random_state=0).fit(X, Y, TREATED * (X.index % 5 > 0), TREATED)
    assert survival.subgroups("tier")["(missing)"].value == pytest.approx(4.5 - 2, abs=0.1)
    assert instrument.subgroups("tier")["(missing)"].value == pytest.approx(3 / 0.8, abs=0.4)
