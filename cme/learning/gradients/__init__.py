"""The policy gradient, and the rules for doses, slates and items that ascend it."""
