"""Answers on seeded logs of every kind, so that a change shows what it moves.

After a change that is meant to move them, run this file as a script to write them again.
"""

import json
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from cme import (
    CounterfactualMeanEmbedding,
    InstrumentalEffect,
    PolicyEvaluator,
    PolicyLearner,
    ProximalEffect,
    SequentialEvaluator,
    SequentialLearner,
    TreatmentEffect,
)
from evaluation.simulated.churn import ChurnWorld
from evaluation.simulated.decisions import Customers
from evaluation.simulated.discrete import Rough, Smooth, kang_schafer
from evaluation.simulated.doses import dose_curve
from evaluation.simulated.effects import confounded_trial, kidney_stones
from evaluation.simulated.hidden_causes import cost_shock, encouragement, two_proxies
from evaluation.simulated.sepsis import ward
from evaluation.simulated.slates import Recommender

PINNED = Path(__file__).with_name("pinned.json")


def answer(estimate):
    verdict = estimate.verdict or ("reliable" if estimate.diagnostics.reliable else "unreliable")
    return {"value": estimate.value, "stderr": estimate.stderr, "verdict": verdict}


def fitted(log, model="kernel", **more):
    return PolicyEvaluator(model, random_state=0).fit(log.X, log.y, log.action, **more)


def smooth():
    world = Smooth(4, 3, seed=1)
    evaluator = fitted(world.draw(500, 1))
    others = world.contexts(300, np.random.default_rng(1)) + 0.2
    estimate = evaluator.evaluate(world.target)
    return {
        "value": answer(estimate),
        "against the log": answer(evaluator.compare(world.target)),
        "another population": answer(evaluator.evaluate(world.target, others)),
        "rows of another population": answer(evaluator.evaluate(world.target(others), others)),
        "cdf": {"value": estimate.distribution.cdf(1.0)},
        "test": {"value": evaluator.test(world.target).statistic},
    }


def boosted():
    world = Rough(seed=2)
    return {"value": answer(fitted(world.draw(600, 2), "auto").evaluate(world.target))}


def propensities():
    world = Smooth(3, 2, hidden=1, seed=3)
    log = world.draw(500, 3)
    return {"value": answer(fitted(log, propensity=log.propensity).evaluate(world.target))}


def poor_overlap():
    world = Smooth(8, 2, sharpness=5, seed=4)
    return {"value": answer(fitted(world.draw(500, 4)).evaluate(1))}


def misspecified():
    return {"value": answer(fitted(kang_schafer(500, 5)).evaluate(1))}


def grouped_in_dask():
    log = Smooth(3, 2, seed=6).draw(500, 6)
    table = dd.from_pandas(pd.DataFrame(log.X).add_prefix("x"), npartitions=2)
    evaluator = PolicyEvaluator("kernel", random_state=0)
    evaluator.fit(table, log.y, log.action, groups=np.arange(500) // 5)
    return {"difference": answer(evaluator.compare(lambda X: (X.x0 > 0).astype(int), 0))}


def experiment_and_log():
    world = Smooth(3, 2, seed=7)
    a, b = world.draw(200, 7, randomized=True), world.draw(500, 8)
    columns = np.vstack([a.X, b.X]), np.r_[a.y, b.y], np.r_[a.action, b.action]
    evaluator = PolicyEvaluator("kernel", random_state=0)
    evaluator.fit(*columns, source=np.arange(700) < 200, randomized=True)
    return {"value": answer(evaluator.evaluate(1))}


def doses():
    curve = fitted(dose_curve(500, 9, n_columns=5)).dose_response([0, 1, 9])
    return dict(zip(("low", "high", "beyond the log"), map(answer, curve.estimates), strict=True))


def slates():
    world = Recommender(10)
    evaluator = fitted(world.draw(400, 0.9, 10), item_features=world.items)
    return {"value": answer(evaluator.evaluate(world.target))}


def effects():
    log = confounded_trial(500, "shift", 11)
    ate, att = (
        TreatmentEffect(estimand, random_state=0, outcome_model="kernel").fit(
            log.X, log.y, log.action
        )
        for estimand in ("ate", "att")
    )
    return {
        "average": answer(ate.effect_),
        "on the treated": answer(att.effect_),
        "subgroup": answer(ate.subgroups(log.X[:, 0] > 0)[True]),
        "median": {"value": ate.quantile_effects(0.5).effect.iloc[0]},
        "sensitivity": {"value": ate.effect_.sensitivity(benchmark=False).robustness_value},
    }


def cures():
    stones = kidney_stones()
    effect = TreatmentEffect(random_state=0, outcome_model="kernel")
    return {"average": answer(effect.fit(stones[["stone"]], stones.cured, stones.surgery).effect_)}


def rare_events():
    log = confounded_trial(600, "none", 12)
    evaluator = PolicyEvaluator("kernel", random_state=0).fit(log.X, log.y > 2.2, log.action)
    return {"value": answer(evaluator.evaluate(1))}


def embedding():
    log = Smooth(3, 2, seed=13).draw(300, 13)
    cores = {rank: CounterfactualMeanEmbedding(rank=rank, random_state=0) for rank in (None, 40)}
    return {
        f"rank {rank}": {"value": core.fit(log.X, log.y).embed(log.X + 0.3).expectation()}
        for rank, core in cores.items()
    }


def episodes():
    found = {}
    for name, world in ("churn", ChurnWorld()), ("ward", ward()):
        log = world.draw(400, 14)
        evaluator = SequentialEvaluator(random_state=0).fit(log.X, log.y, **log.roles())
        found[name] = answer(evaluator.evaluate(world.noisy_best(0.5)))
    return found | {"against the log": answer(evaluator.compare(world.noisy_best(0.5)))}


def instruments():
    offer, shock = encouragement(800, 15), cost_shock(800, 16, n_instruments=2)
    compliers, dose = (
        InstrumentalEffect(random_state=0).fit(log.X, log.y, log.treatment, log.instrument)
        for log in (offer, shock)
    )
    return {
        "compliers": answer(compliers.effect_),
        "their share": answer(compliers.compliers_.share),
        "slope": answer(dose.effect_),
        "shift": answer(dose.shift(0.5)),
        "strength": {"value": dose.strength_},
    }


def proxies():
    log = two_proxies(800, 17)
    model = ProximalEffect(random_state=0)
    model.fit(log.X, log.y, log.treatment, log.treatment_proxy, log.outcome_proxy)
    return {"effect": answer(model.effect_), "strength": {"value": model.strength_}}


def personal_effects():
    log = confounded_trial(800, "none", 18)
    y = log.y + log.action * (1 + np.tanh(2 * log.X[:, 0]))
    effect = TreatmentEffect(random_state=0).fit(log.X, y, log.action)
    low, high = effect.predict_interval(log.X[:100]).T
    return {
        "spread": {"value": effect.predict(log.X[:100]).std()},
        "width": {"value": np.mean(high - low)},
        "top half": answer(effect.ranking().gain(0.5)),
    }


def learners():
    log, found = Customers().draw(1_500, 19), {}
    for policy in "kernel", "tree":
        learner = PolicyLearner(policy=policy, random_state=0).fit(log.X, log.y, log.action)
        found[policy] = answer(learner.gain_)
    log = ChurnWorld().draw(400, 20)
    learner = SequentialLearner(random_state=0).fit(log.X, log.y, **log.roles())
    return found | {"episodes": answer(learner.gain_)}


LOGS = [smooth, boosted, propensities, poor_overlap, misspecified, grouped_in_dask, doses, slates]
LOGS += [experiment_and_log, effects, cures, rare_events, embedding]
LOGS += [episodes, instruments, proxies, personal_effects, learners]


@pytest.mark.parametrize("log", LOGS, ids=lambda log: log.__name__)
def test_the_answers_are_the_pinned_ones(log):
    pinned = json.loads(PINNED.read_text())[log.__name__]
    found = log()
    assert list(found) == list(pinned)
    for name, each in pinned.items():
        assert found[name].pop("verdict", None) == each.pop("verdict", None), name
        # Rounding differs between processors, and can move a split of a tree. Among the repeated
        # states of episodes, it also changes which are drawn as landmarks.
        share = 0.25 if "episodes" in (log.__name__, name) else 0.02
        reach = share * each.get("stderr", abs(each["value"]) / 4)
        assert found[name] == pytest.approx(each, rel=0, abs=reach), name


if __name__ == "__main__":
    PINNED.write_text(json.dumps({log.__name__: log() for log in LOGS}, indent=1) + "\n")
