"""Who gains from what: personal effects, and rules that are learned from them."""
