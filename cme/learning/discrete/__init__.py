"""How a rule over discrete actions is chosen."""
