"""The counterfactual mean embedding, as published."""

from __future__ import annotations

import copy
from numbers import Integral, Real
from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from cme.data.columns import ColumnLike, check_aligned, is_dask, numbers, outcomes, to_pandas
from cme.data.encoder import Encoder
from cme.data.log import Seed, seed_from
from cme.data.table import TableLike, as_frame
from cme.kernels import Gaussian, Kernel, as_points, standard_gaussians
from cme.linalg.backend import Array, Backend, on_device, to_host
from cme.linalg.blocks import memory_budget
from cme.linalg.nystrom import Nystrom, choose_landmarks
from cme.linalg.solvers import ExactSolver, LowRankSolver, Problem
from cme.results.embedding import Embedding

EXACT_ROWS = 2_000  # past this, the exact solve's search takes seconds
AUTO_RANK = 1_000  # its sums cost what an exact solve of EXACT_ROWS does, for each 10,000 rows
OUTCOME_RANK, OUTCOME_TOLERANCE = 64, 1e-6  # enough of the outcome's features to rank the ridges


class CounterfactualMeanEmbedding(RegressorMixin, BaseEstimator):
    """The distribution that y would have if X followed another distribution.

    With `rank=None` and `fit_intercept=False` the weights are those of Muandet et al.,
    (K + n·ridge·I)⁻¹ L 1/m. They are biased when the target is far sharper than the sample, and
    come with no interval: for policies, prefer `PolicyEvaluator`.

    Args:
        kernel: A kernel on the columns of X as they are, with a category as its level's number.
            The default is a Gaussian of median bandwidth on standardised columns.
        outcome_kernel: The kernel of `embed`; by default, a Gaussian likewise.
        ridge: A positive number, or "auto" for the least leave-one-out error: that of the
            embedding if `outcome_kernel` is given, and that of y otherwise. With "auto" the
            weights of a broad target take as little as a hundredth of it, which lessens their bias.
        rank: None solves exactly, and a number uses that many Nyström landmarks. "auto" is exact
            up to 2,000 rows and takes 1,000 landmarks beyond.
        fit_intercept: Adds an unpenalised constant, so that the weights sum to 1.
        random_state: Fixes the landmarks.
        device: "cuda" moves host data to a GPU, block by block. CuPy arrays stay where they are.
        memory_limit: Bytes, or a size such as "2GB". The default is the free memory.

    Attributes:
        kernel_: The kernel, with its bandwidths fixed.
        ridge_: The ridge of `predict`, and the most that the weights take.
        rank_: The number of features, or None for the exact solve.
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        outcome_kernel: Kernel | None = None,
        ridge: float | str = "auto",
        rank: int | str | None = "auto",
        fit_intercept: bool = True,
        random_state: Seed = None,
        device: str | None = None,
        memory_limit: int | str | None = None,
    ) -> None:
        self.kernel = kernel
        self.outcome_kernel = outcome_kernel
        self.ridge = ridge
        self.rank = rank
        self.fit_intercept = fit_intercept
        self.random_state = random_state
        self.device = device
        self.memory_limit = memory_limit

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.input_tags.allow_nan = self.kernel is None
        return tags

    def fit(self, X: TableLike, y: ColumnLike) -> Self:
        """X is (n, d), the logged contexts and actions together; y is (n,) or (n, q)."""
        if y is None:
            raise ValueError("This estimator requires y to be passed, but the target y is None.")
        for kernel in (self.kernel, self.outcome_kernel):
            if not isinstance(kernel, Kernel | None):
                raise ValueError(f"A kernel must come from cme.kernels, not be {kernel!r}.")
        backend = Backend.of(X, self.device)
        rng = np.random.default_rng(seed_from(self.random_state))
        budget = memory_budget(self.memory_limit, backend.free_bytes())
        points, Y = self._points(X, reset=True), _outcomes(y)
        check_aligned(
            points.shape[0], X=X if hasattr(X, "shape") else None, y=y if hasattr(y, "shape") else Y
        )
        points = copy.deepcopy(points)
        self.outcomes_, Y = backend.put(copy.deepcopy(Y)), as_points(to_host(Y)).astype(float)
        ridge, rank = self._choices(points.shape[0], budget)
        if self.kernel is None:
            self.kernel_ = (
                standard_gaussians(points)[0] if on_device(X) else Gaussian().resolve(points)
            )
        else:
            self.kernel_ = self.kernel.resolve(points, getattr(self, "feature_names_in_", ()))
        self.outcome_kernel_ = (
            self.outcome_kernel.resolve(Y) if self.outcome_kernel else standard_gaussians(Y)[0]
        )
        criterion = Y if ridge else self._criterion(Y, rng)
        intercept = self.fit_intercept
        problem = Problem(self.kernel_, points, Y, criterion, ridge, intercept, backend, budget)
        self.solver_: ExactSolver | LowRankSolver
        if rank is None:
            self.solver_, self.rank_ = ExactSolver.fit(problem), None
        else:
            self.solver_ = LowRankSolver.fit(problem, rank, rng)
            self.rank_ = len(self.solver_.centre)
        self.ridge_ = self.solver_.ridge
        return self

    def _choices(self, n: int, budget: int) -> tuple[float | None, int | None]:
        """The ridge (None: search) and the rank (None: exact)."""
        if self.ridge != "auto" and not (isinstance(self.ridge, Real) and 0 < self.ridge < np.inf):
            raise ValueError(f"ridge must be positive or 'auto', not {self.ridge!r}.")
        if self.rank not in (None, "auto") and not (
            isinstance(self.rank, Integral) and self.rank >= 1
        ):
            raise ValueError(f"rank must be a positive integer, None or 'auto', not {self.rank!r}.")
        ridge = None if self.ridge == "auto" else float(self.ridge)
        largest = int((budget / ExactSolver.bytes_needed(1, search=ridge is None)) ** 0.5)
        if self.rank == "auto":
            return ridge, None if n <= min(EXACT_ROWS, largest) else max(
                1, min(AUTO_RANK, largest // 2)
            )
        size = n if self.rank is None else min(n, int(self.rank))
        if size > largest:
            needed = ExactSolver.bytes_needed(size, search=ridge is None)
            raise ValueError(
                f"A solve of {size:,} × {size:,} needs {needed / 2**20:,.0f} MiB, but the memory "
                f"limit is {budget / 2**20:,.0f} MiB. Use rank='auto' or a rank below {largest:,}, "
                "or raise memory_limit."
            )
        return ridge, None if self.rank is None else size

    def _criterion(self, Y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The columns whose leave-one-out error picks the ridge."""
        if self.outcome_kernel is None:
            return Y / np.where(Y.std(axis=0) > 0, Y.std(axis=0), 1)
        landmarks = choose_landmarks(Y, OUTCOME_RANK, rng)
        return Nystrom(self.outcome_kernel_, landmarks, OUTCOME_TOLERANCE)(Y)

    def _points(self, X: TableLike, reset: bool = False) -> Array:
        """X as the numbers that the kernel reads."""
        if not reset:
            check_is_fitted(self)
        if on_device(X):
            if (
                X.ndim != 2
                or not X.shape[0]
                or not Backend.of(X).xp.all(Backend.of(X).xp.isfinite(X))
            ):
                raise ValueError("On a device, X must be a 2-D array of finite numbers, with rows.")
            if reset:
                self.encoder_ = None
            validate_data(self, X, skip_check_array=True, reset=reset)
            if self.encoder_ is None:
                return X
        X = to_pandas(X.compute() if is_dask(X) else X)
        if isinstance(X, pd.DataFrame) and reset:
            validate_data(self, X, skip_check_array=True)
        elif not isinstance(X, pd.DataFrame):
            gaps = "allow-nan" if self.kernel is None else True
            X = validate_data(self, X, reset=reset, dtype=np.float64, ensure_all_finite=gaps)
        if reset:
            wanted = self.kernel is None or isinstance(X, pd.DataFrame)
            self.encoder_ = Encoder.fit(as_frame(X)) if wanted else None
        if self.encoder_ is None:
            return (
                validate_data(self, numbers(X, "X"), reset=False)
                if isinstance(X, pd.DataFrame)
                else X
            )
        frame = as_frame(X)
        self.encoder_.warn_of_new_levels(frame)
        if self.kernel is None:
            return self.encoder_(frame)
        return numbers(self.encoder_.codes(frame), "X", "Fill the gaps, or use the default kernel.")

    def predict(self, X: TableLike) -> Array:
        """E[y | x] for each row: (m,) or (m, q), like y."""
        points = self._points(X)
        predicted = self.solver_.predict(points)
        return self.solver_.backend.put(predicted[:, 0] if self.outcomes_.ndim == 1 else predicted)

    def weights(self, X_target: TableLike) -> Array:
        """(n,): the weights β on the fitted rows that stand for the target sample."""
        points = self._points(X_target)
        return self.solver_.backend.put(self.solver_.weights(points))

    def embed(self, X_target: TableLike) -> Embedding:
        """The embedding of y's distribution under the target sample."""
        weights = self.weights(X_target)
        return Embedding(self.outcomes_, weights, self.outcome_kernel_)


def _outcomes(y: ColumnLike) -> Array:
    if on_device(y):
        if not Backend.of(y).xp.all(Backend.of(y).xp.isfinite(y)):
            outcomes(y)  # raises, and names the row
        return y
    y = to_pandas(y)
    if not isinstance(y, pd.Series | pd.DataFrame):
        y = check_array(y, ensure_2d=False, ensure_all_finite=False, dtype=None, input_name="y")
    return outcomes(y)[0].reshape(y.shape)
