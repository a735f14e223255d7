"""What a model and its agents found, as tables in the user's own columns."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeRegressor

from drl import ActorCritic, DeconfoundingModel, Trajectories
from drl.models.default.mixture.ensemble import Ensemble
from drl.models.default.mixture.next_code import MOST_LEVELS

_SHOWN_TRAITS = 5  # more would bury the few that matter
_NOTABLE = 0.15  # standard deviations between strata, below which a trait is left out
_OTHER_AMOUNT = 0.25  # standard deviations of the action, from which two amounts differ
_LEAST_REGION = 0.05  # the share of the steps that a described region must hold
_REGIONS = 4


def typical(actions: np.ndarray, weights: np.ndarray | None = None) -> str:
    """The commonest label, or the quartiles of the amounts."""
    if actions.dtype.kind == "f":
        low, high = np.quantile(actions, [0.25, 0.75], weights=weights, method="inverted_cdf")
        return f"{low:.3g} to {high:.3g}"
    labels, codes = np.unique(actions, return_inverse=True)
    counts = np.bincount(codes, weights)
    return f"{labels[counts.argmax()]} ({counts.max() / counts.sum():.0%})"


def strata_table(model: DeconfoundingModel, data: Trajectories) -> pd.DataFrame:
    """Each stratum's share, and its outcome, action, length and endings as logged."""
    posterior = model.confounder_posterior(data).astype(float)
    beliefs = posterior[data.owner]
    means = data.rows.rewards @ beliefs / beliefs.sum(0)
    if not isinstance(model.network_, Ensemble):
        # This posterior has not seen the rewards, and regressing on it undoes its blur.
        means = np.linalg.lstsq(beliefs, data.rows.rewards)[0]
    shares = posterior / posterior.sum(0)
    table = {
        "share": model.prior_,
        "mean_outcome": means if model.diagnostics_.distinct else np.nan,
        "typical_action": [typical(data.rows.actions, weights) for weights in beliefs.T],
        "mean_length": data.lengths @ shares,
        "ended": np.nan if data.terminal is None else data.terminal @ shares,
    }
    return pd.DataFrame(table, index=pd.RangeIndex(1, model.n_strata_ + 1, name="stratum"))


def strata_traits(model: DeconfoundingModel, data: Trajectories) -> pd.DataFrame:
    """The few features of the context in which the strata differ most, and each one's mean."""
    seen = _features(data)
    moves, coded = seen.diff().abs()[data.position > 0], seen.nunique() <= MOST_LEVELS
    traits = pd.concat(
        [
            seen.add_prefix("Mean "),
            np.sign(moves.loc[:, coded]).add_prefix("Chance that ").add_suffix(" changes"),
            moves.loc[:, ~coded].add_prefix("Mean change of "),
        ],
        axis=1,
    )
    beliefs = model.confounder_posterior(data)[data.owner].astype(float)
    means = traits.fillna(0).T @ beliefs / (traits.notna().T.astype(float) @ beliefs)
    gaps = ((means.max(axis=1) - means.min(axis=1)) / traits.std().where(traits.std() > 0)).dropna()
    shown = gaps[gaps > _NOTABLE].nlargest(_SHOWN_TRAITS).index
    return means.loc[shown].set_axis(range(1, model.n_strata_ + 1), axis=1).rename_axis("trait")


def where_agents_differ(agents: Mapping[str, ActorCritic], data: Trajectories) -> pd.DataFrame:
    """The log's steps in a few regions: how often two agents differ in each, and what they do."""
    actions = {name: agent.replay_log(data) for name, agent in agents.items()}
    first, second = actions.values()
    logged, seen = data.rows.actions, _features(data)
    differs = (
        first != second if data.discrete else abs(first - second) > _OTHER_AMOUNT * logged.std()
    )
    differs, seen = differs.reshape(len(logged), -1).any(1), seen.fillna(seen.median())
    tree = DecisionTreeRegressor(
        max_leaf_nodes=_REGIONS,
        min_samples_leaf=_LEAST_REGION,
        min_impurity_decrease=_LEAST_REGION**2,
        random_state=0,
    ).fit(seen.to_numpy(), differs)
    leaves, rows = tree.apply(seen.to_numpy()), []
    for leaf in np.unique(leaves):
        inside = leaves == leaf
        path = tree.decision_path(seen[inside][:1].to_numpy()).indices[:-1]
        cuts = zip(seen.columns[tree.tree_.feature[path]], tree.tree_.threshold[path], strict=True)
        spans = (_side(seen[name], cut, seen[name][inside].iloc[0] > cut) for name, cut in cuts)
        row = {"where": ", ".join(spans) or "everywhere", "share": inside.mean()}
        row |= {"differ": differs[inside].mean(), "logger": typical(logged[inside].ravel())}
        rows.append(row | {name: typical(own[inside].ravel()) for name, own in actions.items()})
    return pd.DataFrame(rows).sort_values("differ", ascending=False).set_index("where")


def _features(data: Trajectories) -> pd.DataFrame:
    """An image has none to speak of."""
    seen = data.rows.observations
    if seen.ndim > 2:
        return pd.DataFrame({"step": data.position})
    return pd.DataFrame(seen, columns=data.columns or [f"x{j + 1}" for j in range(seen.shape[1])])


def _side(column: pd.Series, cut: float, above: bool) -> str:
    """One side of a cut, by a value that the column takes."""
    if "=" in str(column.name) and column.isin([0, 1]).all():
        return str(column.name).replace("=", " is " if above else " is not ", 1)
    if above:
        return f"{column.name} ≥ {column[column > cut].min():.4g}"
    return f"{column.name} ≤ {column[column <= cut].max():.4g}"
