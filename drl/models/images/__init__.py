"""The parts that both models add when the observations are images."""
