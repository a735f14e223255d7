"""The form in which the stratum may move every part of a step: an ensemble of mixtures."""
