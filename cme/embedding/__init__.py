"""The published counterfactual mean embedding, and the MMD test."""
