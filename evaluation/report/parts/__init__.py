"""The tables that several kinds of answer have."""
