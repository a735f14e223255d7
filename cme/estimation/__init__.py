"""The one-step estimator: it joins a model, weights and checks into scores.

These are the steps of the method. `PolicyEvaluator.fit` takes the first four, and `evaluate` the
rest. `Nuisances.of_kernel` deals the folds and runs steps 2 to 4 in order, and `with_regressor`
then adds boosting. Between them and `fit`, `best_model` picks among a slate's encodings. For steps
6 to 8, `answer` chooses the propensities and calls `counterfactuals`.

| Step             | Function                      | In `cme/`                      |
|------------------|-------------------------------|--------------------------------|
| 1. The log       | `check_log`                   | `estimation/encoding.py`       |
| 2. Features      | `KernelProblem.solve`         | `nuisance/kernel.py`           |
| 3. Outcome model | `OutcomeRegression.of_kernel` | `nuisance/outcome.py`          |
| 4. Propensities  | `Propensities.fit`            | `nuisance/propensity.py`       |
| 5. The target    | `Question.of`                 | `nuisance/question.py`         |
| 6. Weights       | `weigh`                       | `nuisance/weights.py`          |
| 7. Scores        | `counterfactuals`             | `estimation/counterfactual.py` |
| 8. Checks        | `diagnose`                    | `estimation/diagnose.py`       |
| 9. Interval      | `estimate`                    | `estimation/analysis.py`       |

Words that have one meaning throughout the package:

- *sample*: the rows on which choices are made. That is all of a log of up to 50,000 rows, and at
  most 250,000 of a longer one.
- *sketch*: the random part of a long log from which Gram matrices are summed.
- *finding*: a warning with a `code`, which may make an answer unreliable.
- *cell*: a discrete action, which has a ridge system of its own. All doses or slates are one cell.
- *block*: in `Design`, a run of rows that is read at once; in `CrossFit`, the features that share a
  penalty.
- *vector*: a dose or a slate as numbers.
- *carrier*: what a level's effect multiplies, which is 1 for a shift, or a column for a slope.
- *target*: what a policy does on each row.
- *matching row*: a logged row whose action the target might have taken.
- *circumstances*: a row's period, and the actions that were open to it.
- *question*: a target on a population, with its starting weights.
"""
