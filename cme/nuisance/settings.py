"""The parameters that the estimators share, checked."""

from __future__ import annotations

from dataclasses import dataclass

from sklearn.base import BaseEstimator

from cme.compute.backend import Backend
from cme.compute.blocks import memory_budget
from cme.compute.design import DEFAULT_BUDGET
from cme.data.log import seed_from
from cme.data.table import TableLike, is_dask
from cme.errors import Argument, InputError
from cme.kernels import Kernel

GPU_SHARE = 1 / 3  # of its free memory, for kept features; the rest is for the blocks at work


@dataclass(frozen=True)
class Settings:
    """An estimator's parameters. Those not listed are as in `PolicyEvaluator`.

    Attributes:
        backend: The device that makes the passes over the log.
        budget: The bytes of features that may be kept between passes.
        seed: Fixes every draw.
    """

    outcome_model: str | BaseEstimator
    kernel: Kernel | None
    greater_is_better: bool
    backend: Backend
    budget: int
    seed: int
    outcome_kernel: Kernel | None = None

    @property
    def is_learned(self) -> bool:
        """Whether the user gave neither a kernel nor a model. The library's own need no column for
        each level of a category."""
        return self.kernel is None and isinstance(self.outcome_model, str)

    @classmethod
    def of(cls, estimator: BaseEstimator, X: TableLike) -> Settings:
        """Checks an estimator's parameters, for a fit to the contexts X."""
        model = getattr(estimator, "outcome_model", "kernel")
        is_named = isinstance(model, str) and model in ("auto", "kernel", "boosting")
        if not is_named and not (hasattr(model, "fit") and hasattr(model, "predict")):
            raise InputError(
                Argument("outcome_model"),
                f" must be 'auto', 'kernel', 'boosting' or a scikit-learn model, not {model!r}.",
            )
        backend = Backend.of(X, estimator.device)
        if is_dask(X) and not backend.is_host:
            problem = "A Dask table is read on its workers' CPUs. Leave "
            raise InputError(problem, Argument("device"), " out.")
        default = DEFAULT_BUDGET if backend.is_host else int(GPU_SHARE * backend.free_bytes())
        budget = memory_budget(estimator.memory_limit, default)
        outcome_kernel = getattr(estimator, "outcome_kernel", None)
        if not isinstance(outcome_kernel, Kernel | None):
            problem = f" must come from cme.kernels, not be {outcome_kernel!r}."
            raise InputError(Argument("outcome_kernel"), problem)
        return cls(
            outcome_model=model,
            kernel=estimator.kernel,
            greater_is_better=estimator.greater_is_better,
            backend=backend,
            budget=budget,
            seed=seed_from(estimator.random_state),
            outcome_kernel=outcome_kernel,
        )
