"""Vowpal Wabbit's contextual bandit logs: `cb` and `cb_adf` text, and DSJSON."""
