"""The paper's figures 2, 3, 7 and 8, and the plots of the deconfounding report."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from drl import ActorCritic, Trajectories
from drl.envs import Episodes
from evaluation.axes import COLOURS, add_legend, short_label, styled_axes

_PAPER_STEPS = 200  # of an episode


def plot_frames(rows: Mapping[str, np.ndarray]) -> Figure:
    """Figures 2 and 7: a named row for each (sequences, steps, height, width) array of frames."""
    n, steps = next(iter(rows.values())).shape[:2]
    size = 2.6 + 0.42 * n * (steps + 0.4), 0.2 + 0.48 * len(rows)
    figure = Figure(size, layout="constrained")
    grid = figure.subplots(len(rows), n, squeeze=False)
    for axes, (name, sequences) in zip(grid, rows.items(), strict=True):
        axes[0].set_ylabel(short_label(name), rotation=0, ha="right", va="center", fontsize=9)
        for ax, frames in zip(axes, sequences, strict=True):
            strip = np.pad(frames.astype(float), ((0, 0), (1, 1), (1, 1)), constant_values=0.5)
            ax.imshow(np.hstack(list(strip)), "gray", vmin=0, vmax=1, interpolation="nearest")
            ax.set(xticks=[], yticks=[], frame_on=False)
    return figure


def plot_confounder(posterior: np.ndarray, truth: np.ndarray, ax: Axes | None = None) -> Axes:
    """Figure 8: each sequence's inferred confounder, coloured by its true stratum.

    A `PaperModel`'s first two coordinates are scattered. Probabilities of strata, or a single
    coordinate, make a histogram of the last column.
    """
    chances = bool(np.allclose(posterior.sum(1), 1, atol=1e-4) and posterior.min() >= 0)
    flat = chances or posterior.shape[1] == 1
    name = "chance of the last stratum" if chances else "u₁"
    ax, entries = styled_axes(ax, name, "sequences" if flat else "u₂"), []
    bins = np.histogram_bin_edges(posterior[:, -1], 25).tolist()
    for stratum, colour in zip(np.unique(truth), cycle(COLOURS)):
        points = posterior[truth == stratum]
        if flat:
            counts, edges = np.histogram(points[:, -1], bins)
            handle: Artist = ax.stairs(counts, edges, color=colour, fill=True, alpha=0.6)
        else:
            handle = ax.scatter(
                points[:, 0], points[:, 1], s=7, color=colour, alpha=0.6, linewidths=0
            )
        entries.append((handle, f"true u = {stratum}"))
    add_legend(ax, entries)
    return ax


def plot_strata(posterior: np.ndarray, ax: Axes | None = None) -> Axes:
    """One episode's (steps, strata) `posterior`, from `step_posterior`, as a stack at each step."""
    ax = styled_axes(ax, "step", "chance")
    steps, n_strata = np.arange(1, len(posterior) + 1), posterior.shape[1]
    colours = colormaps["viridis"](np.linspace(0.1, 0.9, n_strata))
    below = posterior.cumsum(1) - posterior
    bars = [
        ax.bar(steps, posterior[:, k], 0.9, below[:, k], color=colours[k]) for k in range(n_strata)
    ]
    ax.set_ylim(0, 1)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    names = [str(k + 1) for k in range(n_strata)]
    ax.legend(
        bars[::-1],
        names[::-1],
        title="stratum",
        frameon=False,
        loc="center left",
        bbox_to_anchor=(1, 0.5),
    )
    return ax


def plot_learning_curves(
    agents: Mapping[str, ActorCritic], ax: Axes | None = None, *, label: str = "reward"
) -> Axes:
    """Figure 3(a): each agent's reward in its own model, smoothed over a fifteenth of the run."""
    ax, entries = styled_axes(ax, "iteration", f"imagined {label} a step"), []
    for (name, agent), colour in zip(agents.items(), cycle(COLOURS)):
        history = agent.history_
        smooth = history["reward"].rolling(max(1, len(history) // 15), min_periods=1).mean()
        entries.append((ax.plot(history["iteration"], smooth, color=colour)[0], name))
    add_legend(ax, entries)
    return ax


def plot_agents(
    agents: Mapping[str, ActorCritic],
    data: Trajectories,
    episodes: Mapping[str, Episodes],
    is_strong: Callable[[np.ndarray], np.ndarray],
) -> Figure:
    """Figure 3: each agent's learning curve; its returns and its share of strong actions in its own
    model, from the first states of `data`; and the returns of its true `episodes`."""
    figure = Figure((10, 6.4), layout="constrained")
    curves, *others = figure.subplots(2, 2).flat
    plot_learning_curves(agents, curves).set_title("(a) Training", loc="left")
    titles = "(b) In its own model", "(c) In its own model", "(d) In the true environment"
    labels = "return", "share of strong actions", "return"
    for ax, title, label in zip(others, titles, labels, strict=True):
        styled_axes(ax, "episode", label).set_title(title, loc="left")
    for (name, agent), colour in zip(agents.items(), cycle(COLOURS)):
        imagined = agent.model_.rollout(data, agent, _PAPER_STEPS, random_state=0)
        series = imagined.expected_rewards.sum(1), is_strong(imagined.actions).mean(1)
        for ax, values in zip(others, (*series, episodes[name].returns), strict=True):
            ax.plot(values, ".", color=colour, ms=4)
    return figure


def plot_action_rewards(
    table: pd.DataFrame, ax: Axes | None = None, *, action: str = "action", label: str = "reward"
) -> Axes:
    """The columns `observational` and `interventional`, against an index of amounts or labels.

    A column `stderr` gives the latter 95% bars.
    """
    amounts = table.index.dtype.kind == "f"
    ax = styled_axes(ax, action, f"mean {label}")
    places = table.index.to_numpy() if amounts else np.arange(len(table))
    if not amounts:
        ax.set_xticks(
            places, [short_label(name, 14) for name in table.index], rotation=30, ha="right"
        )
        ax.set_xlim(-0.5, len(table) - 0.5)
    style = "o-" if amounts else "o"
    margin = 1.96 * table["stderr"] if "stderr" in table else None
    done = ax.errorbar(places, table["interventional"], margin, fmt=style, color=COLOURS[0], ms=4)
    seen = ax.plot(places, table["observational"], style, color=COLOURS[1], ms=7, mfc="none")
    add_legend(ax, [(done.lines[0], "if given to everyone"), (seen[0], "as the log shows it")])
    return ax
