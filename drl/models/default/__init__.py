"""`DeconfoundingModel`: a state filter, under either the `staged` or the `mixture` form.

The staged form is kept because a mixture is slower, and is blurred by lasting noise.
"""
