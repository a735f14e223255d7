"""The form in which the stratum moves only actions and rewards, fitted a stage at a time."""
