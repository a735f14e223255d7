"""Where the outcome bends or jumps about a dose policy, which `estimation/kink.py` corrects for."""
