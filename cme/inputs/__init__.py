"""Users' tables and columns become checked arrays here, once."""
