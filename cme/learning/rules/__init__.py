"""Learned rules as they are applied, printed and stored. None holds a logged row."""
