"""Simulated logs whose answers are known."""
