"""When a column counts as heavy-tailed, for the kernels' scales and for the encoder's.

It stands apart from `cme.kernels` so that applying a stored rule does not import scikit-learn.
"""

HEAVY_TAILS = 1.5  # a deviation of over this many interquartile ranges is set by a few far values
