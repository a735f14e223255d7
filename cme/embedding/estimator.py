"""The counterfactual mean embedding, as published."""

from __future__ import annotations

import copy
from numbers import Real
from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from cme.compute.backend import Array, Backend, on_device, to_host
from cme.compute.blocks import InMemory, memory_budget
from cme.compute.nystrom import Nystrom, Points, choose_landmarks
from cme.compute.solvers import ExactSolver, LowRankSolver, Problem, bytes_needed
from cme.data.columns import ColumnLike, check_aligned, is_dask, numbers, outcomes, to_pandas
from cme.data.given import gather, table_with
from cme.data.log import SAMPLE_ROWS, Seed, seed_from
from cme.data.partitions import DaskTable
from cme.data.points import PointReader, novel_rows, sample_with_all_levels
from cme.data.table import MemoryTable, TableLike, as_frame
from cme.embedding.rank import EXACT_ROWS, check_rank
from cme.errors import Argument, InputError
from cme.kernels import Gaussian, Kernel, as_points, standard_gaussians
from cme.results.embedding import Embedding

AUTO_RANK = 1_000  # its sums cost what an exact solve of EXACT_ROWS does, for each 10,000 rows
OUTCOME_RANK = 64  # enough of the outcome's features to rank the ridges


class CounterfactualMeanEmbedding(RegressorMixin, BaseEstimator):
    """The distribution that y would have if X followed another distribution.

    With `rank=None` and `fit_intercept=False` the weights are those of Muandet et al.,
    (K + n·ridge·I)⁻¹ L 1/m. They are biased when the target is far sharper than the sample, and
    come with no interval: for policies, prefer `PolicyEvaluator`.

    X may be a Dask DataFrame, which the low-rank solve reads where it lies. Answers are NumPy
    arrays, or CuPy ones for a CuPy table.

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
        random_state: Fixes the landmarks and, past 50,000 rows, the sample that sets the scales.
        device: "cuda" moves host data to a GPU, block by block. CuPy arrays stay where they are.
        memory_limit: Bytes, or a size such as "2GB". The default is the free memory.

    Attributes:
        kernel_: The kernel, with its bandwidths fixed.
        ridge_: The ridge of `predict`, and the most that the weights take.
        rank_: The number of features, or None for the exact solve.

    Examples:
        >>> x = np.linspace(-2, 2, 100)[:, None]
        >>> core = CounterfactualMeanEmbedding().fit(x, x[:, 0] ** 2)
        >>> print(f"{core.embed([[0.5], [1.5]]).expectation():.2f}")  # the mean of 0.25 and 2.25
        1.25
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
        X, Y = self._checked_log(X, y)
        n = Y.shape[0]
        self.outcomes_ = Backend.of(Y).put(copy.deepcopy(Y))
        Y = as_points(to_host(Y)).astype(float)

        # The kernels, with their bandwidths fixed on a sample of the rows.
        ridge, rank = self._ridge_and_rank(n, budget, backend)
        is_whole = rank is None or n <= SAMPLE_ROWS
        rows = np.arange(n) if is_whole else np.sort(rng.choice(n, SAMPLE_ROWS, replace=False))
        points, sample, rows = self._fit_encoder(X, rows)
        if self.kernel is not None:
            self.kernel_ = self.kernel.resolve(sample, getattr(self, "feature_names_in_", ()))
        elif on_device(X):
            self.kernel_ = standard_gaussians(sample)[0]
        else:
            self.kernel_ = Gaussian().resolve(sample)
        self.outcome_kernel_ = (
            self.outcome_kernel.resolve(Y) if self.outcome_kernel else standard_gaussians(Y)[0]
        )

        # The ridge solve.
        problem = Problem(
            kernel=self.kernel_,
            X=points,
            sample=sample,
            rows=rows,
            Y=Y,
            criterion=Y if ridge else self._criterion(Y, rng),
            ridge=ridge,
            intercept=self.fit_intercept,
            backend=backend,
            budget=budget,
        )
        self.solver_: ExactSolver | LowRankSolver
        if rank is None:
            self.solver_ = ExactSolver.fit(problem)
            self.rank_ = None
        else:
            self.solver_ = LowRankSolver.fit(problem, rank, rng)
            self.rank_ = len(self.solver_.centre)
        self.ridge_ = self.solver_.ridge
        return self

    def _checked_log(
        self, X: TableLike, y: ColumnLike
    ) -> tuple[DaskTable | pd.DataFrame | Array, Array]:
        """The table, whose columns are recorded, and the outcomes of its rows, in memory."""
        if _is_dask_frame(X):
            table, narrow = table_with(X, {"y": y})
            assert isinstance(table, DaskTable)
            self._checked(table.glimpse, reset=True)
            _refuse_empty(table)
            return table, _outcomes(gather(table, **narrow)["y"])
        y = y.compute() if is_dask(y) else y
        indexed = X if isinstance(X, pd.DataFrame) else None
        X = self._checked(X, reset=True)
        Y = _outcomes(y)
        check_aligned(X.shape[0], X=indexed, y=y if hasattr(y, "shape") else Y)
        return X, Y

    def _ridge_and_rank(
        self, n: int, budget: int, backend: Backend
    ) -> tuple[float | None, int | None]:
        """The ridge (None: search) and the rank (None: exact)."""
        if self.ridge != "auto" and not (isinstance(self.ridge, Real) and 0 < self.ridge < np.inf):
            raise ValueError(f"ridge must be positive or 'auto', not {self.ridge!r}.")
        check_rank(self.rank)
        ridge = None if self.ridge == "auto" else float(self.ridge)
        # Bytes for each entry of the system's matrix.
        exact = bytes_needed(1, search=ridge is None, in_place=backend.is_host)
        low_rank = bytes_needed(1, search=ridge is None, in_place=False)
        largest = int((budget / low_rank) ** 0.5)
        if self.rank == "auto":
            if n <= EXACT_ROWS and exact * n * n <= budget:
                return ridge, None
            return ridge, max(1, min(AUTO_RANK, largest // 2))
        size = n if self.rank is None else min(n, int(self.rank))
        needed = (exact if self.rank is None else low_rank) * size * size
        if needed > budget:
            raise ValueError(
                f"A solve of {size:,} × {size:,} needs {needed / 2**20:,.0f} MiB, but the memory "
                f"limit is {budget / 2**20:,.0f} MiB. Use rank='auto' or a rank below {largest:,}, "
                "or raise memory_limit."
            )
        return ridge, None if self.rank is None else size

    def _criterion(self, Y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The columns whose leave-one-out error picks the ridge."""
        if self.outcome_kernel is None:
            return Y / np.where(np.ptp(Y, axis=0) > 0, Y.std(axis=0), 1)
        landmarks = choose_landmarks(Y, OUTCOME_RANK, rng)
        return Nystrom(self.outcome_kernel_, landmarks, tolerance=1e-6)(Y)

    def score(self, X: TableLike, y: ColumnLike, sample_weight: ColumnLike = None) -> float:
        """The R² of `predict`."""
        predicted, weights = to_host(self.predict(X)), to_pandas(sample_weight)
        return float(r2_score(to_pandas(y), predicted, sample_weight=weights))

    def _checked(self, X: TableLike, reset: bool = False) -> pd.DataFrame | Array:
        """A table in memory, as a frame or an array of numbers. `reset` records its columns."""
        if not Backend.of(X).is_host:
            xp = Backend.of(X).xp
            if X.ndim != 2 or not X.shape[0] or not xp.all(xp.isfinite(X)):
                raise ValueError("On a device, X must be a 2-D array of finite numbers, with rows.")
            return validate_data(self, X, skip_check_array=True, reset=reset)
        X = to_pandas(X.compute() if is_dask(X) else X)
        if isinstance(X, pd.DataFrame):
            return validate_data(self, X, skip_check_array=True) if reset else X
        if reset and _is_plain(X) and X.ndim == 2:
            self.n_features_in_ = X.shape[1]
            self.__dict__.pop("feature_names_in_", None)
            return X
        gaps = "allow-nan" if self.kernel is None else True
        return validate_data(self, X, reset=reset, dtype=np.float64, ensure_all_finite=gaps)

    def _fit_encoder(
        self, X: DaskTable | pd.DataFrame | Array, rows: np.ndarray
    ) -> tuple[Points, Array, np.ndarray]:
        """Fits the encoder to `rows`. Gives all the points, and a sample of them with its rows."""
        if self.kernel is not None and (on_device(X) or isinstance(X, np.ndarray)):
            self.encoder_ = None
            return Points(InMemory(copy.deepcopy(X))), Backend.of(X).take(X, rows), rows
        X = to_host(X) if on_device(X) else X  # the encoder puts the columns on one scale there
        table = X if isinstance(X, DaskTable) else MemoryTable(X, InMemory(as_frame(X)))
        rows, frame, self.encoder_ = sample_with_all_levels(table, rows)
        reader = PointReader(self.encoder_, scaled=self.kernel is None)
        if isinstance(table, DaskTable):
            return Points(table.source, reader), reader(frame), rows
        points = reader.whole(table.source.data)
        return Points(InMemory(points)), points[rows], rows

    def _points(self, X: TableLike) -> Points:
        """Another table, as the numbers that the kernel reads."""
        check_is_fitted(self)
        encoder = self.encoder_
        reader = PointReader(self.encoder_, scaled=self.kernel is None)
        if _is_dask_frame(X):
            table = DaskTable.of(X)
            _refuse_empty(table)
            if encoder is None:
                validate_data(self, reader(table.glimpse), reset=False)
            elif encoder.decoder().whole.any():  # only categories have levels, and a pass costs
                encoder.warn_of_new_levels(novel_rows(table, encoder))
            return Points(table.source, reader)
        X = self._checked(X)
        if encoder is not None:
            frame = as_frame(X)
            encoder.warn_of_new_levels(frame)
            X = reader.whole(frame)
        elif isinstance(X, pd.DataFrame):
            X = validate_data(self, numbers(X, "X"), reset=False)
        return Points(InMemory(X))

    def predict(self, X: TableLike) -> Array:
        """E[y | x] for each row: (m,) or (m, q), like y."""
        points = self._points(X)
        predicted = self.solver_.predict(points)
        return Backend.of(X).put(predicted[:, 0] if self.outcomes_.ndim == 1 else predicted)

    def weights(self, X_target: TableLike) -> Array:
        """(n,): the weights β on the fitted rows that stand for the target sample."""
        points = self._points(X_target)
        return Backend.of(X_target).put(self.solver_.weights(points))

    def embed(self, X_target: TableLike) -> Embedding:
        """The embedding of y's distribution under the target sample."""
        weights = self.weights(X_target)
        return Embedding(Backend.of(weights).put(self.outcomes_), weights, self.outcome_kernel_)


def _is_dask_frame(X: TableLike) -> bool:
    return is_dask(X) and hasattr(X, "columns") and X.ndim == 2


def _refuse_empty(table: DaskTable) -> None:
    if not table.n_rows:
        raise InputError(Argument("X"), " has no rows.")


def _is_plain(values: TableLike) -> bool:
    """Whether scikit-learn's checks would pass this as it is. Their first call in a process takes
    a tenth of a second, to look for plug-ins."""
    floats = type(values) is np.ndarray and values.dtype == np.float64
    return bool(floats and np.ndim(values) and np.size(values) and np.isfinite(values).all())


def _outcomes(y: ColumnLike) -> Array:
    """y as finite numbers, in its own shape and on its own device."""
    if not Backend.of(y).is_host:
        if not Backend.of(y).xp.all(Backend.of(y).xp.isfinite(y)):
            outcomes(y)  # raises, and names the row
        return y
    y = to_pandas(y)
    if not isinstance(y, pd.Series | pd.DataFrame) and not _is_plain(y):
        y = check_array(y, ensure_2d=False, ensure_all_finite=False, dtype=None, input_name="y")
    return outcomes(y)[0].reshape(y.shape)
