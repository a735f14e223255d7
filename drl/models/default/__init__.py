"""`DeconfoundingModel`: a state filter, under either the `staged` or the `mixture` form."""
