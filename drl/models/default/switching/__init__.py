"""Strata that change within an episode: whether a log has them, and where each step lies.

A `chain.Chain` is a hidden Markov model with linear heads, which is cheap to fit exactly.
`search.ChainSearch` fits several and compares them. If the best one switches, the model's
ensemble is trained on its posterior.
"""
