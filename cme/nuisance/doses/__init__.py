"""Where the outcome bends or jumps about a dose policy, which `estimation/kink.py` corrects for.

The outcome is fitted along the offset, which is the logged dose less the policy's. The curve is the
Bayesian average of smooth curves, and of curves with a corner near the policy's dose, or a cusp or
a round peak at it.

- A policy that mixes up to four doses gets a curve for each.
- A dose of two to four amounts gets a curve along each. It also gets a smooth surface and a peak
  across them, fitted mostly to the rows near the policy's dose.
- For another population, the curve is fitted mostly to the logged rows that are like it.
- An array of doses for another population says nothing of the logged rows, so `stand_in` imitates
  its rule there. If that misses by enough to hide a corner, the answer is unreliable.
"""
