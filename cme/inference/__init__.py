"""Scores, and the errors, bands and tests that follow from them."""
