"""The one-step estimator: it joins a model, weights and checks into scores."""
