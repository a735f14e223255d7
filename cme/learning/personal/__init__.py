"""Personal effects: who gains more from a treatment, and whether the log shows it."""
