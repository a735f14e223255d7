"""A policy for whole episodes, and its held-out gain. Start at `learner.py`."""
