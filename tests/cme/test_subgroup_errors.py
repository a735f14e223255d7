"""A subgroup's label may predict the outcome without being in the context."""

import numpy as np
import pytest
from scipy.stats import ttest_ind

from cme import TreatmentEffect


def test_each_segment_of_a_plain_trial_gets_welchs_interval():
    rng = np.random.default_rng(0)
    big, treated = rng.random(2000) < 0.3, rng.integers(2, size=2000)
    y = 100 * big + 2 * treated + 5 * rng.normal(size=2000)
    effects = TreatmentEffect(random_state=0).fit(None, y, treated).subgroups(big)
    for label in (False, True):
        arms = (y[(big == label) & (treated == arm)] for arm in (1, 0))
        welch = ttest_ind(*arms, equal_var=False).confidence_interval()
        assert effects[label].interval() == pytest.approx(tuple(welch), abs=0.02)
