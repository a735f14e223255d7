"""Nothing in a stored rule, its SQL or its printed form singles out fewer than 10 rows."""

import io
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import cme
from cme.data.disclosure import common_range, plausible_range
from cme.data.encoder import Encoder
from cme.learning import training
from cme.learning.discrete import tree_search
from cme.learning.discrete.orderings import orderings
from cme.learning.limits import Limits
from cme.learning.rules.contexts import ContextColumns
from cme.learning.rules.forest import RegressionTree
from cme.learning.rules.tree import Among, Decision, cases_of, decide, questions

quick = settings(max_examples=15, deadline=None, derandomize=True)
seeds = st.integers(0, 10_000)


def people(n, rng):
    """Row 0 is the one person in Hamlet, and the only one with a dosage or a bonus."""
    first = np.arange(n) == 0
    return pd.DataFrame(
        {
            "salary": np.where(first, 98_765_432.1, rng.lognormal(10.5, 0.5, n)),
            "town": np.where(first, "Hamlet", rng.choice(["York", "Bath"], n)),
            "dosage": np.where(first, 73.512, np.nan),
            "bonus": np.where(first, 4_321.987, 0.0),
        }
    )


def contents(learner, path):
    """The text of the file's document, and every number in the file."""
    learner.save(path)
    arrays = dict(np.load(io.BytesIO(path.read_bytes().partition(b"\n")[2])))
    text, numbers = arrays.pop("document").tobytes().decode(), []
    json.loads(text, parse_float=numbers.append)
    floats = [array.ravel() for array in arrays.values() if array.dtype.kind == "f"]
    return text, np.concatenate([np.array(numbers, float), *floats])


def holds_any(numbers, secrets, rtol=1e-12):
    ordered, secrets = np.sort(numbers), np.asarray(secrets, float)
    reach = rtol * np.abs(secrets)
    below = np.searchsorted(ordered, secrets - reach, side="left")
    return np.any(below < np.searchsorted(ordered, secrets + reach, side="right"))


@pytest.mark.parametrize("kind", ["kernel", "linear", "tree", "dose"])
def test_a_file_holds_nothing_of_one_person(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "STEPS", 10)
    monkeypatch.setattr(training, "SINGLE_STEPS", 10)
    rng, n = np.random.default_rng(0), 401
    X = people(n, rng)
    action = rng.normal(size=n) if kind == "dose" else rng.integers(2, size=n)
    pays = (X.town != "York") & (X.salary > 30_000)
    y = action * (pays - 0.5) + 0.1 * rng.normal(size=n)
    policy = "linear" if kind == "dose" else kind
    learner = cme.PolicyLearner(policy=policy, outcome_model="kernel", random_state=0)
    text, numbers = contents(learner.fit(X, y, action), tmp_path / "rule.cme")

    assert {"salary", "town"} <= set(learner.columns_) and "York" in text
    assert "Hamlet" not in text + str(learner) + (learner.to_sql() if kind == "tree" else "")
    assert not holds_any(numbers, [*X.salary, *y, *action[action % 1 != 0]])
    assert not holds_any(numbers, [73.512, 4_321.987, 4_321.987 / 2, 4_321.987 / n], rtol=1e-6)
    assert np.abs(numbers[np.isfinite(numbers)]).max() < 1e6
    pickled = pickle.dumps(learner)
    assert not any(np.float64(value).tobytes() in pickled for value in [*X.salary, *y])
    with pytest.warns(UserWarning, match="under 10 rows"):
        supported = learner.supported(X)
    assert not supported[0] and supported.mean() > 0.99


@pytest.mark.filterwarnings("ignore:The episodes differ in length")
def test_a_sequential_file_holds_nothing_of_one_episode(tmp_path):
    rng, n, steps = np.random.default_rng(0), 120, 12
    episode, step = np.indices((n, steps)).reshape(2, -1)
    X = people(n, rng).assign(a=rng.normal(size=n), b=rng.normal(size=n), c=rng.normal(size=n))
    X = X.iloc[episode].reset_index(drop=True)
    action = rng.integers(2, size=len(X))
    y = action * (X.a * X.b + X.c + np.log(X.salary) - 10) + rng.normal(size=len(X))
    kept = np.arange(len(X)) != 7 * steps  # one episode starts late, and a warning names it
    columns = X, y, action, "patient " + episode.astype(str), step, np.zeros(len(X))
    with pytest.warns(UserWarning, match="patient 7"):
        learner = cme.SequentialLearner(horizon=2, random_state=0).fit(*(c[kept] for c in columns))
    text, numbers = contents(learner, tmp_path / "rule.cme")

    assert "Episode (withheld) starts" in text
    assert "Hamlet" not in text and "patient" not in text and "York" in text
    assert not holds_any(numbers, [*X.salary, *y, 2 * y.max(), 2 * y.min(), 73.512, 4_321.987])
    features = learner.q_.policy.features
    features = getattr(features, "base", features)  # the Gaussian part
    x = learner.contexts_.encode(X[::steps])[:, features.columns]
    distances = np.sort(cdist(features.landmarks, x @ features.projection), axis=1)
    assert np.median(distances[:, 0] / distances[:, 1]) > 0.6  # no row is much the nearest


def test_a_sequential_file_does_not_give_away_the_median_reward(tmp_path):
    rng, (episode, step) = np.random.default_rng(0), np.indices((101, 3)).reshape(2, -1)
    x, action = rng.normal(size=303), rng.integers(2, size=303)
    y = np.clip(5 + action * x + rng.normal(size=303), 4, 6)
    learner = cme.SequentialLearner(random_state=0).fit(x, y, action, episode, step)
    numbers = contents(learner, tmp_path / "rule.cme")[1]
    steps = 1 + 0.98 + 0.98**2  # planning discounts a little
    assert not holds_any(numbers, [steps * (end - np.median(y)) for end in (4, 6)], rtol=1e-9)


@quick
@given(seeds, st.integers(1, 9))
def test_a_columns_summary_does_not_depend_on_a_few_far_values(seed, count):
    rng = np.random.default_rng(seed)
    usual = pd.DataFrame({"pay": rng.lognormal(size=200), "flag": rng.integers(2, size=200) * 1.0})
    usual["spend"], usual["town"] = 0.0, rng.choice(["a", "b"], 200)
    stored = []
    for size in 1e3, 1e7:
        far = pd.DataFrame(size * (1 + rng.random((count, 3))), columns=usual.columns[:3])
        frame = pd.concat([usual, far.assign(town=str(size))], ignore_index=True)
        contexts = ContextColumns.fit(Encoder.fit(frame), frame)
        stored.append(repr(contexts.encoder.columns))
        assert contexts.outside(frame)[200:].all()
    assert stored[0] == stored[1]


@pytest.mark.parametrize("draw", ["uniform", "normal", "exponential", "lognormal"])
def test_the_plausible_range_holds_nearly_all_new_rows(draw):
    sample = getattr(np.random.default_rng(0), draw)
    ends = np.array([plausible_range(sample(size=200)) for _ in range(50)])
    new = sample(size=(50, 2_000))
    assert np.mean((new < ends[:, :1]) | (new > ends[:, 1:])) < 1 / 200


def test_a_dose_range_keeps_an_end_only_if_ten_rows_share_it():
    doses = np.append(np.full(10, 0.3), np.random.default_rng(0).uniform(1, 5, 200))
    low, high = common_range(doses, least=0.3, greatest=doses.max())
    assert low == 0.3 and high not in doses and 10 <= np.sum(doses >= high) < 20


def test_a_split_does_not_give_away_the_least_positive_value():
    spend = np.append(np.zeros(50), np.random.default_rng(0).uniform(1, 9, 50))
    tree = RegressionTree.fit(spend[:, None], spend > 0, depth=1, leaf=10, seed=0)
    assert tree(spend[:, None])[:, 0].tolist() == (spend > 0).tolist()
    assert tree.thresholds[0] in (0.5, 1)


@quick
@given(seeds)
def test_every_part_of_a_tree_speaks_of_ten_rows_or_more(seed):
    rng, n = np.random.default_rng(seed), 150
    frame = pd.DataFrame(
        {
            "town": pd.Series(rng.zipf(1.6, n).astype(str)).mask(rng.random(n) < 0.05),
            "sparse": np.where(rng.random(n) < 0.25, rng.normal(size=n), np.nan),
            "dense": np.where(rng.random(n) < 0.05, np.nan, rng.normal(size=n)),
        }
    )
    kinds = {"town": "category", "sparse": "number", "dense": "number"}
    scores, rows = rng.standard_t(1.5, size=(n, 2)), np.arange(n)
    limits = Limits.of_budget(np.zeros(2), None, np.ones(n))
    draft = tree_search.TreeSearch(orderings(frame, kinds, scores), scores, limits).best(3)
    tree = tree_search.finished(draft, rows, lambda action, own: Decision(action, len(own) / n))

    assert decide(tree, frame).tolist() == tree_search.actions_of(draft, rows).tolist()
    assert all(round(leaf.share * n) >= 10 for _, leaf in cases_of(tree))
    for question in questions(tree):
        column = frame[question.column]
        counts = [column.isna().sum()] if question.or_missing else []
        if isinstance(question, Among):
            counts += [(column == level).sum() for level in question.levels]
        else:
            counts += [(column < question.bound).sum(), (column >= question.bound).sum()]
        assert min(counts) >= 10
