"""The policy estimator: features, ridge fits, weights and their diagnostics."""
