"""The plots of a ranking and of a calibration draw the results' own numbers."""

import numpy as np
from matplotlib.figure import Figure

from cme import TreatmentEffect
from evaluation.report.targeting import plot_calibration, plot_ranking
from evaluation.simulated.personal import WORLDS


def test_plots_show_the_tables():
    log = WORLDS["Nie-Wager B"].draw(400, seed=0)
    effect = TreatmentEffect(random_state=0, outcome_model="kernel").fit(log.X, log.y, log.action)
    ranking, found, axes = effect.ranking(), effect.heterogeneity(), Figure().subplots(3)
    gain, chance = plot_ranking(ranking, axes[0]).lines
    np.testing.assert_allclose(gain.get_ydata(), [0, *ranking.curve.gain])
    np.testing.assert_allclose(chance.get_ydata(), [0, effect.effect_.value])
    advantage = plot_ranking(ranking, axes[1], over_random=True).lines[0]
    np.testing.assert_allclose(advantage.get_ydata(), [0, *ranking.curve.advantage])
    predicted, *points = plot_calibration(found, axes[2]).lines
    np.testing.assert_allclose(predicted.get_ydata(), found.calibration.predicted)
    drawn = np.concatenate([line.get_ydata() for line in points]).astype(float)
    np.testing.assert_allclose(np.sort(drawn), np.sort(found.calibration.found))
