"""Users' tables become checked, encoded arrays: once, at the edge."""
