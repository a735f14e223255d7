"""Strata that change within an episode: whether a log has them, and where each step lies."""
