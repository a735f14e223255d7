"""Plots of results. Each draws on the axes that it is given, or on new ones, and returns them."""

from evaluation.plots.confounding import plot_balance, plot_propensities, plot_sensitivity
from evaluation.plots.distributions import (
    plot_densities,
    plot_distributions,
    plot_quantile_effects,
    plot_witness,
)
from evaluation.plots.estimates import plot_dose_response, plot_estimates
from evaluation.plots.outcomes import plot_columns, plot_effect_curve, plot_examples
from evaluation.plots.over_time import plot_event_study, plot_survival

__all__ = [
    "plot_balance",
    "plot_columns",
    "plot_densities",
    "plot_distributions",
    "plot_dose_response",
    "plot_effect_curve",
    "plot_estimates",
    "plot_event_study",
    "plot_examples",
    "plot_propensities",
    "plot_quantile_effects",
    "plot_sensitivity",
    "plot_survival",
    "plot_witness",
]
