"""Whether the past matters beyond the context, and which summaries of it join the state."""
