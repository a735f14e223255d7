"""Level effects on the whole log, for categories of any size. They enter the estimate twice.

*In the features* (`means`), each row gets its level's mean residual of the action, and its level's
means of the columns that differ between levels.

*In the outcome model* (`effects`), each row gets the mean residual of its level's rows in the other
folds, shrunk toward what the level's size and means lead one to expect (`expected`). That takes out
noise. It cannot take out all the confounding, since a small level's mean is shrunk most of the way.

`fit` runs the steps in order, and `rows` holds the sums by level that they all use.
"""

from cme.nuisance.levels.effects import HeldOutLevels, LevelEffects
from cme.nuisance.levels.fit import LevelFit, fit_levels

__all__ = ["HeldOutLevels", "LevelEffects", "LevelFit", "fit_levels"]
