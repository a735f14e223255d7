"""How every answer words its numbers, its verdicts and its grounds."""
