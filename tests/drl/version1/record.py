"""The answers of the files in this folder, which release 0.1.0 saved in format version 1.

`python record.py`, run with that release, writes the files and `answers.json`.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from drl import ActorCritic, DeconfoundingModel, PaperModel, Trajectories

HERE = Path(__file__).parent


def logs():
    """A table with labels, a category and unequal lengths; and arrays with doses."""
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(90), rng.integers(4, 9, 90))
    rows, frail = len(patient), (rng.random(90) < 0.5)[patient]
    new = rng.random(rows) < np.where(frail, 0.8, 0.2)
    table = pd.DataFrame({"patient": patient, "visit": np.arange(rows)})
    table["pulse"], table["grade"] = rng.normal(70, 9, rows), rng.integers(0, 3, rows)
    table["ward"] = rng.choice(["east", "west"], rows)
    table["drug"] = np.where(new, "new", "old")
    table["health"] = new - 3 * frail + rng.normal(size=rows)
    roles = {"episode": "patient", "step": "visit", "action": "drug", "outcome": "health"}
    labels = Trajectories.from_frame(table, context=["ward", "pulse", "grade"], **roles)
    return {"labels": labels, "doses": Trajectories(*rng.normal(size=(3, 60, 4)))}


def answers(agent, data):
    """What an agent, and the model inside it, say of a log."""
    model, few = agent.model_, data[:3]
    first, memory = agent.predict(data.observations[:8, 0])
    played, logged = (model.rollout(few, player, 3, random_state=0) for player in (agent, None))
    env = model.as_env()
    found = {
        "first": first,
        "second": agent.predict(data.observations[:8, 1], memory)[0],
        "states": model.states(few)[:, :3],
        "posterior": model.confounder_posterior(few),
        "glance": model.predict_confounder(few.observations[:, 0]),
        "done": model.expected_reward(few, few.actions)[:, :3],
        "seen": model.expected_reward(few, few.actions, intervene=False)[:, :3],
        "path": model.predict_sequence(few.observations[:, 0], 3, random_state=0),
        "played": played.expected_rewards,
        "logged": logged.rewards,
        "start": env.reset(seed=0)[0],
        "paid": env.step(0)[1],
    }
    if isinstance(model, DeconfoundingModel):
        contrast = model.contrast(data, data.actions, data.actions[0, 0])
        found["contrast"] = [contrast.value, min(contrast.stderr, 1e9)]
        found["failed"] = [check.name for check in model.diagnostics_.checks if not check.passed]
    return {name: np.asarray(value).tolist() for name, value in found.items()}


if __name__ == "__main__":
    small, recorded = {"hidden": 4, "random_state": 0}, {}
    for name, kind, blank in [
        ("strata", "labels", DeconfoundingModel(memory=False, effort=0.2, **small)),
        ("memory", "doses", DeconfoundingModel(1, memory=True, effort=0.05, **small)),
        ("paper", "doses", PaperModel(state_dim=2, n_samples=4, max_steps=5, **small)),
    ]:
        data = logs()[kind]
        agent = ActorCritic(n_iterations=10, **small).fit(blank.fit(data))
        agent.save(HERE / f"{name}-agent.safetensors")
        if name == "strata":
            blank.save(HERE / "strata-model.safetensors")
        recorded[name] = answers(agent, data)
    (HERE / "answers.json").write_text(json.dumps(recorded) + "\n")
