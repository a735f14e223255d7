"""Returns over whole episodes. `evaluator.py` takes these steps:

1. `log.py` checks the rows and puts them in order, and `endings.py` sees how episodes stop.
2. `model.py` fits what no policy changes: the features (`pilot.py`, from `state/`), the summaries
   of the past (`past/`), the ridge systems, and the logging policy (`behaviour.py`).
3. `recursion.py` runs Q backward and the weights forward, over the rows that `steps.py` holds.
4. `scoring.py` gives each episode a score.
5. `result.py` turns the scores into an estimate, which `diagnose.py` checks.

`learning/` learns a policy from the same model.
"""
