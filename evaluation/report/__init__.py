"""What a command found, in words, tables and figures, for a terminal or one HTML page."""
