"""The actor-critic agent: its networks, its training in a model, and its memory of an episode."""
