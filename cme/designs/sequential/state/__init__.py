"""What describes a state: the directions that matter, and the features along them."""
