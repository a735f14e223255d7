"""The repaired model beside its twin: the confounder, an agent, and figures 2, 7 and 8."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from _repaired import (
    SETTINGS,
    SHOWN,
    RepairedRun,
    checks_passed,
    consecutive,
    frame_error,
    unflipped,
)
from _sequences import Run, each, options, print_table
from matplotlib.figure import Figure

from drl import ActorCritic, PaperModel
from drl.envs import Digits
from evaluation.sequences import plot_confounder, plot_frames

PLANNERS = -6861, -4715  # the true returns of the best policies for the logged and true rewards
TURNS = {"Turn left": -30.0, "Stay": 0.0, "Turn right": 30.0}


def twin(run: RepairedRun) -> PaperModel:
    """M_orin, with the same repairs. On vectors it has little to learn, and gets fewer steps."""
    short = {"max_steps": 500} if run.world == "pendulum" else {}
    return run.repaired("twin", confounder_dim=0, **short)


def confounders(runs: list[RepairedRun]) -> dict[str, str]:
    """What the model makes of the confounder. On images, only the first seed gets a twin."""
    twinned = runs if runs[0].world == "pendulum" else runs[:1]
    return {
        "World": runs[0].world,
        "Contrast": each((run.contrast(run.repaired()) for run in runs), "+.2f"),
        "Twin's": each((run.contrast(twin(run)) for run in twinned), "+.2f"),
        "AUC": each((run.auc(run.repaired()) for run in runs), ".3f"),
        "CPU seconds": each((run.costs["repaired"]["seconds"] for run in runs), ".0f"),
    }


def agent(run: RepairedRun) -> dict[str, str]:
    """The default agent, trained in the repaired model, in the true environment."""
    blank = ActorCritic(random_state=run.seed)
    blank.set_params(**{"n_iterations": 2} if run.args.quick else {})
    trained = run.fitted("repaired-agent", blank, lambda: (run.repaired(),))
    played = run.simulator.run(trained, 200, 2 if run.args.quick else 200, 2000 + run.seed)
    value, (worst, best) = played.returns.mean(), PLANNERS
    closed = (value - worst) / (best - worst)
    return {"Seed": f"{run.seed}", "Return": f"{value:,.0f}", "Gap closed": f"{closed:.0%}"}


def frames(runs: list[RepairedRun]) -> dict[str, str]:
    """Errors over the mean frame's, the squares, and the MMD check."""
    fits = [(run, run.repaired()) for run in runs]
    seen = [(model.reconstruct(run.test.data[:SHOWN], run.seed), run) for run, model in fits]
    return {
        "World": runs[0].world,
        "Squares": each((consecutive(found) for found, _ in seen), ".0%"),
        "Reconstruction": each((frame_error(found, run.clean, run) for found, run in seen), ".2f"),
        "From one frame": each((run.forecast_error(model) for run, model in fits), ".2f"),
        "From two": each((run.forecast_error(model, 2) for run, model in fits), ".2f"),
        "Of 7 checks of step one, passed": each((checks_passed(m, run) for run, m in fits), "d"),
    }


def pictures(run: RepairedRun) -> Figure:
    """Figures 2 and 7, with the default model below. Predictions get two frames."""
    data, default = run.test.data[:3], Run(run.world, run.seed, run.args).model()
    strips = {"Logged": data.observations, "Clean": run.clean[:3]}
    for name, model in (("M_orin", twin(run)), ("M_decon", run.repaired()), ("Default", default)):
        guessed = model.predict_sequence(data.observations[:, :2], 5, data.actions, run.seed)
        strips[f"{name}, reconstruction"] = unflipped(model.reconstruct(data, run.seed), run)
        strips[f"{name}, prediction"] = unflipped(guessed, run)
    return plot_frames(strips)


def counterfactuals(run: RepairedRun) -> Figure:
    """Three held-out digits, upright and noisy, under each of the turns."""
    simulator, rng = run.test_simulator, np.random.default_rng(run.seed)
    world = simulator.world
    assert isinstance(world, Digits)
    first = np.column_stack([np.zeros(3), rng.choice(len(world.images), 3)])
    seen, strips = simulator.observe(first, np.zeros(3, bool), rng), {}
    for name, turn in TURNS.items():
        path = [first]
        for _ in range(4):
            path.append(world.advance(path[-1], np.full(3, turn)))
        guessed = unflipped(run.repaired().predict_sequence(seen, 5, turn), run)
        guessed[:, 0] = seen
        strips[f"{name}: the model"] = guessed
        strips["the truth" + " " * len(strips)] = np.stack(list(map(world.draw, path)), 1)
    return plot_frames(strips)


def draw_confounders(runs: list[RepairedRun], path: Path) -> None:
    """Figure 8."""
    figure = Figure((9, 3.0 * ((len(runs) + 1) // 2)), layout="constrained")
    for place, run in enumerate(runs, 1):
        posterior = run.repaired().confounder_posterior(run.test.data)
        ax = figure.add_subplot((len(runs) + 1) // 2, 2, place)
        plot_confounder(posterior, run.test.confounder, ax).set_yscale("log")
        ax.set_title(f"{run.world}: AUC {run.auc(run.repaired()):.3f}", pad=26)
    figure.savefig(path, dpi=80)


def main() -> None:
    args = options(__doc__, list(SETTINGS))
    strata, errors, firsts = [], [], []
    for world in args.worlds:
        runs = [RepairedRun(world, seed, args) for seed in args.seeds]
        strata.append(confounders(runs))
        firsts.append(runs[0])
        if world == "pendulum":
            print_table("An agent on Pendulum vectors", [agent(run) for run in runs])
            continue
        errors.append(frames(runs))
        if args.figures:
            pictures(runs[0]).savefig(args.figures / f"sequences-{world}.png", dpi=90)
        if world == "mnist" and args.figures:
            counterfactuals(runs[0]).savefig(args.figures / "sequences-counterfactual.png", dpi=110)
    print_table("The confounder (the true contrast is +11.14)", strata)
    print_table("Frames' errors over the mean frame's", errors)
    if args.figures:
        draw_confounders(firsts, args.figures / "sequences-confounder.png")


if __name__ == "__main__":
    main()
