"""What a model and its agents found, as tables in the user's own columns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.tree import DecisionTreeRegressor

from cme.data.disclosure import FEWEST_ROWS
from drl import ActorCritic, DeconfoundingModel, Trajectories

_MOST_LEVELS = 12  # a column with more values is an amount, whose changes have a size
_SHOWN_TRAITS = 5  # more would bury the few that matter
_NOTABLE = 0.15  # standard deviations between strata, below which a trait is left out
_OTHER_AMOUNT = 0.25  # standard deviations of the action, from which two amounts differ
_LEAST_REGION = 0.05  # the share of the steps that a described region must hold
_MOST_REGIONS = 4
_SHOWN_EPISODES, _SHOWN_STEPS = 4, 30
_CLUSTERED_EPISODES = 2000


class TypicalEpisode(NamedTuple):
    """The (steps, strata) `posterior` over time, and the `share` of episodes most like it."""

    posterior: np.ndarray
    share: float


def typical_action(actions: np.ndarray, weights: np.ndarray | None = None) -> str:
    """In words, the commonest of these labels, or the quartiles of these amounts."""
    if actions.dtype.kind == "f":
        low, high = np.quantile(actions, [0.25, 0.75], weights=weights, method="inverted_cdf")
        return f"{low:.3g} to {high:.3g}"
    labels, codes = np.unique(actions, return_inverse=True)
    counts = np.bincount(codes, weights)
    return f"{labels[counts.argmax()]} ({counts.max() / counts.sum():.0%})"


def strata_table(model: DeconfoundingModel, data: Trajectories) -> pd.DataFrame:
    """A row for each stratum: its share, and its logged outcome, action, length and endings. A step
    counts in each stratum by its posterior, and an episode by the mean of its steps'."""
    posterior = model.confounder_posterior(data).astype(float)
    by_row = model.row_posterior(data).astype(float)
    if model.is_ensemble_:
        means = data.rows.rewards @ by_row / by_row.sum(0)
    else:
        # This posterior has not seen the rewards, and regressing on it undoes its blur.
        means = np.linalg.lstsq(by_row, data.rows.rewards)[0]
    shares = posterior / posterior.sum(0)
    table = {
        "share": model.prior_,
        "mean_outcome": means if model.diagnostics_.distinct else np.nan,
        "typical_action": [typical_action(data.rows.actions, weights) for weights in by_row.T],
        "mean_length": data.lengths @ shares,
        "ended": np.nan if data.terminal is None else data.terminal @ shares,
    }
    return pd.DataFrame(table, index=pd.RangeIndex(1, model.n_strata_ + 1, name="stratum"))


def strata_traits(model: DeconfoundingModel, data: Trajectories) -> pd.DataFrame:
    """The few traits in which the strata differ most, with a column of means for each stratum.

    A trait is a feature of the context, or how much it changes from step to step.
    """
    features = _features(data)
    changes = features.diff().abs()[data.position > 0]
    categorical = features.nunique() <= _MOST_LEVELS
    traits = pd.concat(
        [
            features.add_prefix("Mean "),
            np.sign(changes.loc[:, categorical]).add_prefix("Chance that ").add_suffix(" changes"),
            changes.loc[:, ~categorical].add_prefix("Mean change of "),
        ],
        axis=1,
    )
    weights = model.row_posterior(data).astype(float)
    means = traits.fillna(0).T @ weights / (traits.notna().T.astype(float) @ weights)
    scales = traits.std()
    differences = (means.max(axis=1) - means.min(axis=1)) / scales.where(scales > 0)
    shown = differences[differences > _NOTABLE].nlargest(_SHOWN_TRAITS).index
    return means.loc[shown].set_axis(range(1, model.n_strata_ + 1), axis=1).rename_axis("trait")


def typical_episodes(model: DeconfoundingModel, data: Trajectories) -> list[TypicalEpisode]:
    """A few courses of the posterior, the commonest first, among the longer half of the episodes.

    Each is the mean of the `FEWEST_ROWS` episodes nearest to a k-means centre. A fixed stratum has
    one posterior for all steps, so it is shown as it stood after each.
    """
    steps = min(_SHOWN_STEPS, int(np.median(data.lengths)))
    sample = data[np.flatnonzero(data.lengths >= steps)[:_CLUSTERED_EPISODES]]
    if model.diagnostics_.switching:
        rows = model.row_posterior(sample)[sample.position < steps]
        courses = rows.reshape(len(sample), steps, -1)
    else:
        so_far = [model.confounder_posterior(sample.head(t + 1)) for t in range(steps)]
        courses = np.stack(so_far, 1)
    points = courses.cumsum(2).reshape(len(sample), -1)  # so that neighbouring grades are near
    n_clusters = min(_SHOWN_EPISODES, len(np.unique(points, axis=0)))
    clusters = KMeans(n_clusters, n_init=3, random_state=0).fit(points)
    episodes = []
    for label, distances in enumerate(clusters.transform(points).T):
        members = np.flatnonzero(clusters.labels_ == label)
        if len(members) >= FEWEST_ROWS:
            nearest = members[distances[members].argsort()[:FEWEST_ROWS]]
            episodes.append(TypicalEpisode(courses[nearest].mean(0), len(members) / len(sample)))
    return sorted(episodes, key=lambda episode: -episode.share)


def where_agents_differ(agents: Mapping[str, ActorCritic], data: Trajectories) -> pd.DataFrame:
    """A row for each of a few regions of the context: its share of the steps, how often the two
    `agents` differ there, and the typical action of each and of the logger.

    The regions are the leaves of a small regression tree of whether the agents differ.
    """
    actions = {name: agent.replay_log(data) for name, agent in agents.items()}
    first, second = actions.values()
    logged = data.rows.actions
    if data.discrete:
        differs = first != second
    else:
        differs = abs(first - second) > _OTHER_AMOUNT * logged.std()
    differs = differs.reshape(len(logged), -1).any(1)
    features = _features(data)
    features = features.fillna(features.median())
    tree = DecisionTreeRegressor(
        max_leaf_nodes=_MOST_REGIONS,
        min_samples_leaf=_LEAST_REGION,
        min_impurity_decrease=_LEAST_REGION**2,
        random_state=0,
    ).fit(features.to_numpy(), differs)

    leaves, regions = tree.apply(features.to_numpy()), []
    for leaf in np.unique(leaves):
        inside = leaves == leaf
        region = {
            "where": _leaf_in_words(tree, features, example=int(inside.argmax())),
            "share": inside.mean(),
            "differ": differs[inside].mean(),
            "logger": typical_action(logged[inside].ravel()),
        }
        for name, chosen in actions.items():
            region[name] = typical_action(chosen[inside].ravel())
        regions.append(region)
    return pd.DataFrame(regions).sort_values("differ", ascending=False).set_index("where")


def _features(data: Trajectories) -> pd.DataFrame:
    """The context as a table with a row for each step. Of an image it holds only the step."""
    observations = data.rows.observations
    if observations.ndim > 2:
        return pd.DataFrame({"step": data.position})
    names = data.columns or [f"x{j + 1}" for j in range(observations.shape[1])]
    return pd.DataFrame(observations, columns=names)


def _leaf_in_words(tree: DecisionTreeRegressor, features: pd.DataFrame, *, example: int) -> str:
    """The conditions that lead to the leaf which holds the row `example` of `features`."""
    nodes = tree.decision_path(features.iloc[[example]].to_numpy()).indices[:-1]
    conditions = {}  # a later cut on the same side of a column implies the earlier one
    for node in nodes:
        column, cut = features.iloc[:, tree.tree_.feature[node]], tree.tree_.threshold[node]
        above = column.iloc[example] > cut
        conditions[column.name, above] = _condition(column, cut, above=above)
    return ", ".join(conditions.values()) or "everywhere"


def _condition(column: pd.Series, cut: float, *, above: bool) -> str:
    """One side of a cut in words, by a value that the column takes: "age ≥ 65", "ward is east"."""
    if "=" in str(column.name) and column.isin([0, 1]).all():
        return str(column.name).replace("=", " is " if above else " is not ", 1)
    if above:
        return f"{column.name} ≥ {column[column > cut].min():.4g}"
    return f"{column.name} ≤ {column[column <= cut].max():.4g}"
