"""The estimates that an answer by an instrument or by proxies is set beside."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from cme import Estimates, Finding, InstrumentalEffect, ProximalEffect, TreatmentEffect
from cme.data.table import TableLike
from cme.designs.two_stage.strength import MIN_STRENGTH
from evaluation.linear import LinearTwoStage
from evaluation.report.logs import LogColumns


def simpler_methods(
    model: InstrumentalEffect | ProximalEffect,
    *,
    log: LogColumns,
    identifying: Mapping[str, pd.DataFrame],
    covariates: TableLike,
    parameters: Mapping[str, Any],
) -> dict[str, Estimates]:
    """The effects by each method that applies, from the rows that have an outcome.

    Args:
        identifying: The instrument or the proxies, by the argument of `fit` that took them.
        covariates: All that one could adjust for: the context, and any proxies.
        parameters: For the `TreatmentEffect` that adjusts for the covariates.

    Returns:
        "plain" adjusts for nothing, "least_squares" and "adjusted" for the covariates, and
        "linear_two_stage" is two-stage least squares.
    """
    outcome, weight = log.outcome, log.weight
    if outcome.isna().any():
        weight = outcome.notna() * (1.0 if weight is None else weight)
        outcome = outcome.fillna(0)

    def effects(
        estimator: LinearTwoStage | TreatmentEffect, X: TableLike, **more: Any
    ) -> Estimates:
        estimator.fit(
            X, outcome, treatment=log.action, groups=log.groups, sample_weight=weight, **more
        )
        return estimator.effects_

    linear = LinearTwoStage(control=model.control_)
    with warnings.catch_warnings(action="ignore"):  # the model's own fit has given them
        methods = {"plain": effects(linear, None)}
        if covariates is not None:
            methods["least_squares"] = effects(linear, covariates)
        if covariates is not None and model.treatments_ is not None:
            methods["adjusted"] = effects(TreatmentEffect(**parameters), covariates)
        two_stage = effects(linear, log.context, **identifying)
    if model.strength_ < MIN_STRENGTH:  # a line through a weak first stage fares no better
        weak = Finding("weak_instrument", "The first stage is weak.")
        for level, effect in two_stage.items():
            checks = effect.diagnostics.with_findings([weak])
            two_stage[level] = replace(effect, diagnostics=checks)
    return methods | {"linear_two_stage": two_stage}
