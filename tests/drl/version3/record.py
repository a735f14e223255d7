"""The answers of the files in this folder, which commit 419715b saved in format version 3.

`python record.py`, run with the code of that commit, writes the files and `answers.json`.
"""

import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd

from drl import ActorCritic, DeconfoundingModel, PaperModel, Trajectories

HERE = Path(__file__).parent
VERSION_1 = runpy.run_path(str(HERE.parent / "version1" / "record.py"))


def visits(ends):
    """A table with gaps and a category that changes, in which the episodes may end."""
    rng = np.random.default_rng(0)
    patient, visit = np.divmod(np.arange(320), 4)
    rows, frail = len(patient), (rng.random(80) < 0.5)[patient]
    new = rng.random(rows) < np.where(frail, 0.8, 0.2)
    table = pd.DataFrame({"patient": patient, "visit": visit})
    table["pulse"] = np.where(rng.random(rows) < 0.2, np.nan, rng.normal(70, 9, rows))
    table["ward"] = rng.choice(["east", "west"], rows)
    table["drug"] = np.where(new, "new", "old")
    table["health"] = new - 3 * frail + rng.normal(size=rows)
    table["left"] = (visit == 3) & frail
    roles = {"episode": "patient", "step": "visit", "action": "drug", "outcome": "health"}
    terminal = "left" if ends else None
    return Trajectories.from_frame(table, context=["ward", "pulse"], terminal=terminal, **roles)


def frames():
    """A noisy dot that the action moves along a strip."""
    rng = np.random.default_rng(0)
    actions = rng.integers(0, 2, (120, 4))
    place = (rng.integers(0, 6, (120, 1)) + actions.cumsum(1) - actions) % 6
    pixels = (place[..., None, None] == np.arange(6)) ^ (rng.random((120, 4, 2, 6)) < 0.1)
    return Trajectories(pixels, actions, place + rng.normal(size=place.shape))


def logs():
    own = {"visits": visits(ends=False), "endings": visits(ends=True), "frames": frames()}
    return VERSION_1["logs"]() | own


def answers(agent, data):
    """What version 1 answered, and what an agent has answered since."""
    first = data.observations[:8, 0]
    found = {"chances": agent.predict_proba(first), "belief": agent.predict_belief(first)}
    try:
        found["value"] = agent.predict_value(first)
    except ValueError:
        found["value"] = "refused"
    found = {name: np.asarray(value).tolist() for name, value in found.items()}
    return VERSION_1["answers"](agent, data) | found


if __name__ == "__main__":
    small, agents = {"hidden": 4, "random_state": 0}, {}
    for name, log, blank in [
        ("staged", "visits", DeconfoundingModel(2, effort=0.05, **small)),
        ("mixture", "endings", DeconfoundingModel(2, effort=0.05, **small)),
        ("images", "frames", DeconfoundingModel(2, code_size=9, effort=0.5, **small)),
        ("repaired", "frames", PaperModel.repaired(state_dim=3, max_steps=100, **small)),
    ]:
        agents[name] = ActorCritic(n_iterations=10, **small).fit(blank.fit(logs()[log])), log
    # An agent that was trained under version 1, and saved again under version 3.
    older = ActorCritic.load(HERE.parent / "version1" / "strata-agent.safetensors")
    agents["resaved"] = older, "labels"
    recorded = {}
    for name, (agent, log) in agents.items():
        agent.save(HERE / f"{name}-agent.safetensors")
        recorded[name] = answers(agent, logs()[log])
    (HERE / "answers.json").write_text(json.dumps(recorded) + "\n")
