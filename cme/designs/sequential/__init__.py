"""The parts of `SequentialEvaluator` and `SequentialLearner`."""
