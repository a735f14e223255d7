"""Features for the two-stage solve: a context's, and its terms with a few other variables.

Each block is linear, or what a kernel adds to the linear ones. So a penalty on a block takes away
curvature or interaction and nothing else, and with all of those gone the model is linear
two-stage least squares.
"""
