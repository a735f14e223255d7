"""The default model on images: its frames, its squares, and the MMD check."""

from __future__ import annotations

import numpy as np
from _repaired import CHECKED, checks_passed, consecutive, frame_error
from _sequences import Run, by_figure, each, options, print_table

from drl.envs import ConfoundedLog, Simulator
from drl.envs.drawing import SQUARE
from evaluation.sequences import check_rollouts

SHOWN = 1000


def held_out(run: Run) -> ConfoundedLog:
    """The sequences whose frames are scored."""
    return run.test_simulator.log(20 if run.args.quick else SHOWN, random_state=3000 + run.seed)


def measure(run: Run) -> dict[str, float]:
    """One seed's figures. Errors are shares of the mean frame's."""
    model, log = run.model(), held_out(run)
    data, clean = log.data, run.test_simulator.clean_frames(log)
    seen = model.reconstruct(data)
    figures = {"squares": consecutive(seen), "seen": frame_error(seen, clean, run)}
    for given in (1, 2):
        guessed = model.predict_sequence(data.observations[:, :given], 5, data.actions)
        figures[f"from {given}"] = frame_error(guessed, clean, run, given)
    figures["passed"] = checks_passed(model, run)
    longer = check_rollouts(model, run.test.data[:CHECKED], random_state=run.seed)
    figures["horizon"] = longer.trusted_horizon
    return figures


def least_error(simulator: Simulator, log: ConfoundedLog) -> float:
    """The Pendulum's error for one who knows the physics, the first angle and all the squares,
    and averages over the first speed."""
    world, clean = simulator.world, simulator.clean_frames(log)
    mean, speeds = np.zeros(clean.shape), np.linspace(-7.9, 7.9, 80)
    for speed in speeds:
        state = np.column_stack([log.states[:, 0, 0], np.full(len(clean), speed)])
        for step, action in enumerate(log.data.actions.T):
            mean[:, step] += world.draw(state) / len(speeds)
            state = world.advance(state, action)
    mean[SQUARE] = clean[SQUARE]
    return float(np.mean((mean - clean)[:, 1:] ** 2) / clean.var((0, 1)).mean())


def main() -> None:
    args, rows = options(__doc__, ["pendulum-images", "cartpole-images", "mnist"]), []
    for world in args.worlds:
        seeds = [measure(Run(world, seed, args)) for seed in args.seeds]
        got = by_figure(seeds)
        rows.append(
            {
                "World": world,
                "Squares": each(got["squares"], ".0%"),
                "Reconstruction": each(got["seen"], ".2f"),
                "From one frame": each(got["from 1"], ".2f"),
                "From two": each(got["from 2"], ".2f"),
                "Of 7 checks of step one, passed": each(got["passed"], "d"),
                "Trusted horizon": each(got["horizon"], "d"),
            }
        )
    print_table("Frames", rows)
    run = Run("pendulum-images", args.seeds[0], args)
    least = least_error(run.test_simulator, held_out(run))
    print_table("The least error from one frame of the Pendulum", [{"Error": f"{least:.2f}"}])


if __name__ == "__main__":
    main()
