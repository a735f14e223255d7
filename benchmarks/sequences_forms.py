"""Could one of the default model's forms do another's job? Each is tried where it is not chosen."""

from __future__ import annotations

import time

import numpy as np
from _sequences import Run, options, print_table, strata_auc
from sequences_returns import EpisodicRun, Scored, trajectories
from sequences_traits import TraitRun

from drl import DeconfoundingModel, Trajectories
from drl.draws import Draws
from drl.models.default.mixture.ensemble import Ensemble
from drl.models.default.mixture.search import MixtureSearch
from drl.models.default.switching.search import ChainSearch
from drl.training import Trainer


def scored_on_pendulum(run: Run, model: DeconfoundingModel) -> Scored:
    """The contrast of strong and weak torques, on 5,000 other sequences."""
    strong, weak, original = run.treatments(5000)
    truth = run.simulator.confounding.contrast + original
    return Scored(truth, model.contrast(run.test.data[:5000], strong, weak))


def mixture_for_staged(run: Run, data: Trajectories) -> list[dict[str, str]]:
    """The staged form, and mixtures that start from its strata and take further time."""
    staged, start = run.model(), time.process_time()
    mixtures = staged.refitted(data, random_state=run.seed)
    seconds = run.costs["model"]["seconds"], time.process_time() - start
    rows = []
    for form, model, cost in zip(("staged", "mixture"), (staged, mixtures), seconds, strict=True):
        scored = run.scored(model) if isinstance(run, TraitRun) else scored_on_pendulum(run, model)
        rows.append(
            {
                "World": run.world,
                "Form": form,
                "Error of the contrast": f"{scored:+.3f}",
                "Standard error": f"{scored.estimate.stderr:.3f}",
                "CPU seconds": f"{cost:.0f}",
            }
        )
    return rows


def chain_for_mixture(run: EpisodicRun) -> list[dict[str, str]]:
    """How well the mixture finds diabetes in its log, and how well a chain of two strata does."""
    model, data, draws = run.model(), trajectories(run.logs[0]), Draws(run.seed)
    log = model.network_.encode(data)
    mixtures = MixtureSearch(
        Ensemble.without_members(model.network_, log, draws),
        log,
        Trainer(len(data), validation_fraction=0.1, draws=draws),
        effort=model.effort,
        learning_rate=model.learning_rate,
    )
    search = ChainSearch(mixtures, n_cells=run.truth.n_actions)
    of_chain = search.informed_chain(2).paths(search.steps, search.index).posterior.numpy()
    diabetic = run.truth.diabetic(run.logs[0].state)
    posteriors = {"mixture": model.row_posterior(data), "chain": np.asarray(of_chain)}
    return [
        {"Form": form, "AUC of diabetes at a step": f"{strata_auc(diabetic, posterior):.3f}"}
        for form, posterior in posteriors.items()
    ]


def main() -> None:
    args = options(__doc__, ["fixed", "fixed-noise", "pendulum", "sepsis"], seeds=[0])
    rows, seed = [], args.seeds[0]
    for world in args.worlds:
        if world == "pendulum":
            run = Run(world, seed, args)
            rows += mixture_for_staged(run, run.log.data)
        elif world != "sepsis":
            traits = TraitRun(world, seed, args)
            rows += mixture_for_staged(traits, trajectories(traits.logs[0]))
    print_table("Mixtures in place of the staged form", rows)
    if "sepsis" in args.worlds and args.data:
        rows = chain_for_mixture(EpisodicRun("sepsis", seed, args))
        print_table("A chain in place of the mixture, in sepsis", rows)


if __name__ == "__main__":
    main()
