"""What keeps an answer from singling out a few rows of its log."""
