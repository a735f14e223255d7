"""The time to an event, where follow-up may end first (censoring) and causes may compete."""
