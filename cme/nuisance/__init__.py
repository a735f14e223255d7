"""What the scores are made of: the outcome model, the propensities and the weights."""
