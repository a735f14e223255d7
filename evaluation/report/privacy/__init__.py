"""What keeps an answer from singling out a few rows of its log.

Where 1 to 9 rows have:

- an action or a treatment, it gets no figure. If all such rows together are under 10, they are left
  out of the log, since its mean and its size would give them away.
- a subgroup, in either arm, it is pooled with the next smallest, as in `west + (others)`.
- a context level or a gap, in an arm, its balance figures are withheld, with those of the next
  smallest level. So too for a numeric column in which so few differ from the rest.
- one of several outcomes, that outcome is left out.
- a start date, or a cause of an event, the count shows as `under 10` or `(withheld)`. The next
  smallest count is withheld too, or the others are rounded to the nearest ten.
- a value that a warning quotes, it shows as `(withheld)`.

A survival curve is given at times that lie at least 10 events apart, and its numbers at risk to the
nearest ten. Quantiles, distribution curves and histograms are averaged over at least 10 rows.
"""
