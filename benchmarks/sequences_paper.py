"""The model as published: the confounder, the frames, and an agent."""

from __future__ import annotations

import time

import numpy as np
from _repaired import consecutive, linear_auc, unflipped
from _sequences import Run, options, print_table

from drl import ActorCritic, PaperModel, SequenceModel

SHOWN = 2000


def models(run: Run) -> dict[str, SequenceModel]:
    """M_orin and M_decon at the lean preset for 1,500 steps."""
    found = {}
    for name, size in (("M_orin", 0), ("M_decon", 2)):
        blank = PaperModel(confounder_dim=size, max_steps=1500, random_state=run.seed)
        blank.set_params(**{"max_steps": 5, "n_samples": 2} if run.args.quick else {})
        found[name] = run.fitted(name, blank, lambda: (run.log.data,))
    return found


def auc(posterior: np.ndarray, truth: np.ndarray) -> str:
    """`linear_auc` as a table's cell, which is empty for a model without u."""
    return f"{linear_auc(posterior, truth):.3f}" if posterior.shape[1] else ""


def pictures(run: Run, found: dict[str, SequenceModel]) -> list[dict[str, str]]:
    """Errors against the clean frames. Predictions start from the first frame alone."""
    log = run.test_simulator.log(20 if run.args.quick else SHOWN, random_state=3000 + run.seed)
    data, clean = log.data, run.test_simulator.clean_frames(log)

    def error(frames: np.ndarray, steps: slice = slice(None)) -> str:
        return f"{np.mean((frames - clean)[:, steps] ** 2):.4f}"

    mean = np.broadcast_to(clean.mean((0, 1)), clean.shape)
    rows = [{"Model": "the mean frame", "Reconstruction": error(mean)}]
    rows[0] |= {
        "Prediction": error(mean, slice(1, None)),
        "Squares, reconstructed": "",
        "Squares, predicted": "",
    }
    for name, model in found.items():
        seen = model.reconstruct(data, run.seed)
        guessed = model.predict_sequence(data.observations[:, 0], 5, data.actions, run.seed)
        rows.append(
            {
                "Model": name,
                "Reconstruction": error(unflipped(seen, run)),
                "Prediction": error(unflipped(guessed, run), slice(1, None)),
                "Squares, reconstructed": f"{consecutive(seen):.0%}",
                "Squares, predicted": f"{consecutive(guessed):.0%}",
            }
        )
    return [{"World": run.world} | row for row in rows]


def confounders(run: Run, found: dict[str, SequenceModel]) -> list[dict[str, str]]:
    """What each model makes of the confounder."""
    rows, data, truth = [], run.test.data, run.test.confounder
    for name, model in found.items():
        posterior = model.confounder_posterior(data)
        rows.append(
            {
                "World": run.world,
                "Model": name,
                "Contrast": f"{run.contrast(model, 4000):+.2f}",
                "AUC": auc(posterior, truth),
                "AUC from one frame": auc(model.predict_confounder(data.observations[:, 0]), truth),
                "CPU seconds": f"{run.costs[name]['seconds']:.0f}",
            }
        )
    return rows


def agents(run: Run, found: dict[str, SequenceModel]) -> list[dict[str, str]]:
    """The default agent, trained in each published model, in the true environment."""
    rows = []
    for name in ("M_orin", "M_decon"):
        blank = ActorCritic(n_iterations=2 if run.args.quick else 200, random_state=run.seed)
        agent = run.fitted(f"{name}-agent", blank, lambda name=name: (found[name],))
        played = run.simulator.run(agent, 200, 5 if run.args.quick else 200, 2000 + run.seed)
        figures = f"{played.returns.mean():,.0f}", f"{played.strong_share.mean():.0%}"
        rows.append({"Model": name, "Return": figures[0], "Strong actions": figures[1]})
    return rows


def full_size(run: Run) -> dict[str, str]:
    """What a step of Tables 1 and 2 costs."""
    data, start = run.test.data[:200], time.process_time()
    PaperModel.paper(max_steps=10, random_state=0).fit(data)
    seconds = (time.process_time() - start) / 10
    hours = seconds * 400 * 140_000 / 128 / 3600
    return {"CPU seconds a step": f"{seconds:.2f}", "Hours for 400 epochs": f"{hours:.0f}"}


def main() -> None:
    args = options(__doc__, ["pendulum", "pendulum-images", "cartpole-images", "mnist"], seeds=[0])
    strata, frames = [], []
    for world in args.worlds:
        for seed in args.seeds:
            run = Run(world, seed, args)
            found = models(run)
            strata += confounders(run, found)
            if world == "pendulum":
                print_table("ActorCritic(n_iterations=200) on Pendulum vectors", agents(run, found))
            else:
                frames += pictures(run, found)
            if world == "mnist":
                print_table("PaperModel.paper() on images", [full_size(run)])
    print_table("The confounder (the true contrast is +11.14)", strata)
    print_table("Mean squared error a pixel, and squares in one run of three", frames)


if __name__ == "__main__":
    main()
