"""The search for the learned kernel's terms. Start at `rounds.find_terms`."""
