"""Effects whose confounder is hidden. `instruments.py` and `proximal.py` take these steps:

1. `roles.py` checks the log and the roles of its columns.
2. `model.py` builds the features, and calls `first_stage.py` and then `second_stage.py`, whose
   penalties come from `prior.py`, with a dose's `outline.py`. Both of those choose by
   `evidence.py`. A yes/no instrument needs only the ratio in `compliers.py`.
3. `strength.py`, `local_strength.py`, `agreement.py` and `dose_support.py` check the fit.
4. `estimator.py` takes the user's questions, and `answers.py` gives each a checked estimate.
"""
