"""The answers of the files in this folder: models of images, saved in format version 2.

`python record.py`, run with the code of commit 0aea20b, writes the files and `answers.json`.
"""

import json
import runpy
from pathlib import Path

import numpy as np

from drl import ActorCritic, DeconfoundingModel, PaperModel, Trajectories

HERE = Path(__file__).parent
answers = runpy.run_path(str(HERE.parent / "version1" / "record.py"))["answers"]


def logs():
    """A noisy dot that the action moves along a strip."""
    rng = np.random.default_rng(0)
    actions = rng.integers(0, 2, (200, 4))
    place = (rng.integers(0, 6, (200, 1)) + actions.cumsum(1) - actions) % 6
    frames = (place[..., None, None] == np.arange(6)) ^ (rng.random((200, 4, 2, 6)) < 0.1)
    return {"frames": Trajectories(frames, actions, place + rng.normal(size=place.shape))}


if __name__ == "__main__":
    data, small, recorded = logs()["frames"], {"hidden": 4, "random_state": 0}, {}
    for name, blank in [
        ("images", DeconfoundingModel(2, code_size=9, effort=0.05, **small)),
        ("repaired", PaperModel.repaired(state_dim=3, max_steps=20, **small)),
    ]:
        agent = ActorCritic(n_iterations=10, **small).fit(blank.fit(data))
        agent.save(HERE / f"{name}-agent.safetensors")
        recorded[name] = answers(agent, data)
    (HERE / "answers.json").write_text(json.dumps(recorded) + "\n")
