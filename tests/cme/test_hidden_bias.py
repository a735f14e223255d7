"""What an experiment can and cannot say of another log's hidden bias."""

import re

import numpy as np
import pytest

from cme import PolicyEvaluator

TRIAL, LOG = 400, 3000


def fit(shifts):
    """The outcome is noise, and in the observational rows each action's is shifted."""
    rng, trial = np.random.default_rng(0), np.arange(TRIAL + LOG) < TRIAL
    action = rng.choice(["a", "b"], len(trial))
    y = rng.normal(size=len(trial)) + np.where(action == "a", *shifts) * ~trial
    return PolicyEvaluator(random_state=0).fit(None, y, action, source=trial, randomized=True)


def evaluate(shifts, policy):
    return fit(shifts).evaluate(policy).diagnostics


def test_a_silent_test_says_what_bias_it_could_have_seen():
    checks = evaluate((0, 0), "a")
    seen = float(re.search(r"answer of ([\d.]+) or more", checks.notes[0])[1])
    assert not checks.warnings
    assert seen == pytest.approx((2.5 + 0.84) * np.sqrt(2 / TRIAL + 2 / LOG), rel=0.15)


def test_biases_that_cancel_in_the_value_are_found_by_action():
    checks = evaluate((0.8, -0.6), np.full((TRIAL + LOG, 2), [3 / 7, 4 / 7]))
    [warning] = checks.warnings
    gap = float(re.search(r"action a their outcomes are ([\d.]+) higher", warning)[1])
    assert gap == pytest.approx(0.8, abs=0.2)
    assert not checks.notes


def test_a_comparison_says_which_note_is_the_baselines():
    notes = fit((0, 0)).compare("a", "b").diagnostics.notes
    assert notes == (*evaluate((0, 0), "a").notes, f"Baseline: {evaluate((0, 0), 'b').notes[0]}")
