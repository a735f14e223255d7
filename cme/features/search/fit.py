"""A regression on the search sample: lines, the chosen terms and any level effects.

    target ≈ link(Σ lines + Σ terms + Σ level effects)

The link and the level effects are fitted in turn with the rest (backfitting), so that the choice
of terms is always one of plain least squares, on a *working* target from which those two are gone.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from cme.compute.backend import Array, like, namespace
from cme.compute.blocks import add_up, map_blocks, row_slices
from cme.compute.ridge import Ridge
from cme.features.levels import LevelTerm
from cme.features.link import Link
from cme.features.search.sample import SearchSample
from cme.features.search.screens import PRODUCT_ROWS, Candidates
from cme.features.search.selection import LINE_PENALTY, Entry, evidence, select
from cme.features.terms import Covariate, Line, Term, Values, Variable

SWEEPS = 12  # of backfitting, at most
SETTLED = 1e-4  # a change, as a share of the target's variance, that ends backfitting
OVERSHOT = 1.01  # a sweep that multiplies the squared error by more is undone, and is the last
LARGEST_RESIDUAL = 8.0  # in standard deviations: a wilder row counts as this in the search
LEAST_SQUARE = 4.0  # a term's summed squares: a box of so few rows holds one odd outcome
LINE_ERRORS = 3.0  # standard errors, past which a column's slope is sure


@dataclass(frozen=True, eq=False)
class TermSum:
    """intercept + Σ coefficients · term, (targets, n): fits without links or level effects."""

    coefficients: dict[Term, np.ndarray]
    intercept: np.ndarray

    def __call__(self, values: Values) -> Array:
        z = values.z
        total = like(self.intercept[:, None], z) + namespace(z).zeros_like(z[:, 0])
        for term, coefficients in self.coefficients.items():
            total += like(coefficients, z) @ term(values)
        return total


@dataclass(frozen=True, eq=False)
class FitState:
    """The fit to one target. `beta` goes with the features, and the `working` target is their part
    of the fit plus the `residuals`."""

    beta: np.ndarray
    mean: float
    link: Link
    residuals: np.ndarray
    working: np.ndarray

    @cached_property
    def residual_std(self) -> float:
        """The residuals' standard deviation."""
        return float(self.residuals.std()) or np.finfo(np.float32).eps.item()


@dataclass(eq=False)
class TermFit:
    """A ridge regression on lines and chosen terms, with p features on the sample's n rows.

    Attributes:
        line_features: (lines, n).
        term_features: (width, n) for each chosen term. They are kept apart, so that choosing
            afresh copies none of them.
        gram: (p, p), of the lines' features and then the terms'.
        scalings: Each term's (centre, scale). Its features are (raw − centre) × scale, of total
            variance 1.
        costs: The chosen terms in order, each with the evidence that it must show to stay.
        penalties: Each chosen term's ridge penalty.
        level_terms: The level effects, which are backfitted and have no features.
    """

    sample: SearchSample
    lines: list[Term]
    line_features: np.ndarray
    gram: np.ndarray
    term_features: dict[Term, np.ndarray] = field(default_factory=dict)
    scalings: dict[Term, tuple[np.ndarray, float]] = field(default_factory=dict)
    costs: Candidates = field(default_factory=dict)
    penalties: dict[Term, float] = field(default_factory=dict)
    level_terms: list[LevelTerm] = field(default_factory=list)
    _offered: dict[Term, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of_lines(cls, sample: SearchSample, columns: list[int]) -> TermFit:
        """The fit with a line along each of these columns, and no term yet."""
        no_features = np.empty((0, sample.n_rows), sample.values.z.dtype)
        fit = cls(sample, lines=[], line_features=no_features, gram=np.empty((0, 0)))
        lines = [Term.of(Line(Covariate(j))) for j in columns]
        fit.lines = [line for line in lines if fit._standardised(line).size]
        fit.gram = fit._gram_with(fit.lines)
        fit.line_features = np.concatenate([fit.line_features, *map(fit._standardised, fit.lines)])
        fit._forget_offers()
        return fit

    def of_context(self) -> TermFit:
        """This fit without the action. The terms that remain cost nothing, so that they stay."""
        d = self.sample.n_context
        lines = [line for line in self.lines if max(line.columns) < d]  # these come first
        terms = [term for term in self.costs if max(term.columns) < d]
        used = _places(self.rows, [*lines, *terms])
        return TermFit(
            self.sample.of_context(),
            lines,
            line_features=self.line_features[: len(lines)],
            gram=self.gram[np.ix_(used, used)],
            term_features={term: self.term_features[term] for term in terms},
            scalings=self.scalings,
            costs=dict.fromkeys(terms, 0.0),
            penalties={term: self.penalties[term] for term in terms},
            level_terms=list(self.level_terms),
        )

    @property
    def rows(self) -> dict[Term, slice]:
        """Where each line's and each term's features lie."""
        return _slices([*self.lines, *self.costs])

    @property
    def _blocks(self) -> list[np.ndarray]:
        return [self.line_features, *self.term_features.values()]

    def cross(self, values: np.ndarray) -> np.ndarray:
        """Φᵀ `values`: (p,) from (n,), or (p, m) from (n, m)."""
        return np.concatenate([block @ values for block in self._blocks]).astype(float)

    def _fitted(self, beta: np.ndarray) -> np.ndarray:
        """Φβ, (n,)."""
        beta = beta.astype(self.line_features.dtype)
        fitted = np.zeros(self.sample.n_rows, beta.dtype)
        start = 0
        for block in self._blocks:
            fitted += np.dot(beta[start : start + len(block)], block)
            start += len(block)
        return fitted

    def _forget_offers(self) -> None:
        """Frees the cached features of the candidates, and their directions' values."""
        self.sample.forget_directions(but={f.variable for t in self.costs for f in t.factors})
        self._offered.clear()

    def _standardised(self, term: Term) -> np.ndarray:
        """A term's features, (width, n), centred and of total variance 1. There are none if they
        vary on too few rows."""
        if term not in self._offered:
            raw = term(self.sample.values)
            centre = raw @ self.sample.mean_weights
            features = raw - centre[:, None]
            square = float(np.vdot(features, features))
            scale = (self.sample.n_rows / square) ** 0.5 if square > LEAST_SQUARE else 0.0
            features *= scale
            self.scalings[term] = centre.astype(float), scale
            self._offered[term] = features if scale else features[:0]
        return self._offered[term]

    def _gram_with(self, terms: list[Term]) -> np.ndarray:
        """The Gram matrix of the fit's features, and then those of these terms."""
        parts = [self.line_features[:0], *map(self._standardised, terms)]

        def products(rows: slice) -> tuple[np.ndarray, np.ndarray]:
            new = np.concatenate([part[:, rows] for part in parts])
            old = np.concatenate([block[:, rows] for block in self._blocks])
            return new @ old.T, new @ new.T

        across, among_new = add_up(
            map_blocks(products, row_slices(self.sample.n_rows, PRODUCT_ROWS))
        )
        return np.block([[self.gram, across.T], [across, among_new]])

    def evidence_beside(self, terms: list[Term], states: list[FitState]) -> np.ndarray:
        """Each term's evidence if it alone were added to each target's fit, (terms, targets)."""
        ridge, p = self.ridge(), len(self.gram)
        gram = self._gram_with(terms)
        found = []
        for term, rows in _slices(terms).items():
            across = gram[:p, p:][:, rows]
            left = gram[p:, p:][rows, rows] - across.T @ ridge.solve(across)
            features = self._standardised(term)
            found += [evidence(left, features @ s.residuals, s.residual_std**2)[0] for s in states]
        self._forget_offers()
        return np.reshape(found, (len(terms), len(states)))

    def choose(self, candidates: Candidates, state: FitState, most_features: int) -> None:
        """Chooses afresh among the terms of the fit and the candidates."""
        features = dict(zip(self.lines, self.line_features[:, None], strict=True))
        features |= self.term_features
        offered = [term for term in candidates if term not in features]
        features |= zip(offered, self.sample.map(self._standardised, offered), strict=True)
        features = {term: own for term, own in features.items() if own.size}
        new = [term for term in offered if term in features]
        terms = [*self.costs, *new]
        costs = candidates | self.costs
        rows = _slices(list(features))
        inflations = self.sample.map(lambda t: self._inflation(features[t], state.residuals), terms)
        gram = self._gram_with(new)
        chosen = select(
            gram,
            cross=np.concatenate([[], *(each @ state.working for each in features.values())]),
            square=float(state.working @ state.working),
            n_rows=self.sample.n_rows,
            n_fixed=len(self.lines),
            entries=[Entry(rows[t], costs[t], i) for t, i in zip(terms, inflations, strict=True)],
            most_features=most_features,
        )
        self.penalties = {terms[number]: penalty for number, penalty in chosen.items()}
        self.costs = {term: costs[term] for term in self.penalties}
        used = _places(rows, list(self.rows))
        self.gram = gram[np.ix_(used, used)]
        self.term_features = {term: features[term] for term in self.costs}
        self._forget_offers()

    def _inflation(self, features: np.ndarray, residuals: np.ndarray) -> float:
        """The sandwich variance of Φᵀr, over its variance for even, independent noise."""
        if self.sample.by_group is None:
            sandwich = np.einsum("ji,ji->i", features, features) @ residuals**2
        else:
            products = features * residuals
            sums = self.sample.by_group @ (products - products.mean(axis=1, keepdims=True)).T
            sandwich = np.vdot(sums, sums)
        return max(float(sandwich), 1.0) / max(float(residuals @ residuals), 1.0)

    def ridge(self) -> Ridge:
        """The fit's factored system, ΦᵀΦ + Λ. The fit must have a feature."""
        own = [np.full(term.width, penalty) for term, penalty in self.penalties.items()]
        return Ridge.factor(self.gram, np.concatenate([[LINE_PENALTY] * len(self.lines), *own]))

    def solve(self, target: np.ndarray, *, with_link: bool = True) -> FitState:
        """The fit to one target (n,), by backfitting the features, link and level effects.

        A link can undo any shrinking of its index, which would then go on at every sweep. So the
        index is stretched whenever the target rises faster than it does.
        """
        ridge = self.ridge() if len(self.gram) else None
        mean = float(target.mean())
        effects = np.zeros((len(self.level_terms), len(target)), target.dtype)
        working = target - mean
        last_index, last_error = np.zeros_like(target), np.inf
        for _ in range(SWEEPS):
            beta = self.cross(working)
            beta = ridge.solve(beta) if ridge else beta
            fitted = self._fitted(beta)
            index = mean + fitted + effects.sum(axis=0)
            link = Link.fit(index, target) if with_link else Link()
            residuals = target - link(index)
            if (error := float(residuals @ residuals)) > OVERSHOT * last_error:
                break
            stretch = max(_slope(target, index), 1.0) if link.half_range else 1.0
            link = link.stretched(stretch, centre=mean)
            effects *= stretch
            residuals = self._backfit_levels(effects, residuals)
            working = stretch * fitted + residuals
            state = FitState(stretch * beta, mean, link, residuals=residuals, working=working)
            is_plain = not link.half_range and not self.level_terms
            if is_plain or np.var(index - last_index) < SETTLED * target.var():
                break
            last_index, last_error = index, error
        return state

    def _backfit_levels(self, effects: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """Fits each level term's (n,) `effects` again, in place. It gives the residuals that are
        left, centred and with the wildest drawn in."""
        for effect, term in zip(effects, self.level_terms, strict=True):
            residuals += effect
            effect[:] = self.level_effects(term, residuals)
            residuals -= effect
        largest = LARGEST_RESIDUAL * residuals.std()
        residuals = np.clip(residuals, -largest, largest)
        return residuals - residuals.mean()

    def level_effects(self, term: LevelTerm, residuals: np.ndarray) -> np.ndarray:
        """Each row's shrunken level effect on the residuals, times its carrier, (n,)."""
        sums = self.sample.level_sums(term, residuals)
        effects = sums.sums / (sums.sizes + sums.penalty)
        return effects[self.sample.codes(term.level)] * term.carried(self.sample.values)

    def coefficients(self, state: FitState) -> dict[Term, np.ndarray]:
        """The coefficients of each line's and each term's raw features."""
        return {term: state.beta[span] * self.scalings[term][1] for term, span in self.rows.items()}

    def slopes(self, state: FitState) -> dict[Variable, float]:
        """The slope of each line, by its variable."""
        coefficients = self.coefficients(state)
        return {line.factors[0].variable: float(coefficients[line][0]) for line in self.lines}

    def parts(self, state: FitState) -> dict[Term, np.ndarray]:
        """Each chosen term's part of the fit, (n,)."""
        beta = state.beta.astype(self.line_features.dtype)
        rows = self.rows
        return {term: np.dot(beta[rows[term]], own) for term, own in self.term_features.items()}

    def importances(self, state: FitState) -> dict[Term, float]:
        """The variance of each line's and each term's part of the fit."""
        beta = state.beta
        gram = self.gram / self.sample.n_rows
        return {
            t: float(beta[span] @ gram[span, span] @ beta[span]) for t, span in self.rows.items()
        }

    def sure_lines(self, state: FitState) -> list[Term]:
        """The lines whose slopes are beyond chance."""
        count = len(self.lines)
        if not count:
            return []
        variances = self.ridge().solve(np.eye(len(self.gram))[:, :count]).diagonal()
        is_sure = np.abs(state.beta[:count]) > LINE_ERRORS * state.residual_std * np.sqrt(variances)
        return [line for line, sure in zip(self.lines, is_sure, strict=True) if sure]

    def term_sum(self, states: list[FitState]) -> TermSum:
        """The fits to some targets, as a function of any rows."""
        each = [self.coefficients(state) for state in states]
        stacked = {t: np.reshape([own[t] for own in each], (-1, t.width)) for t in self.rows}
        shift = sum(stacked[term] @ self.scalings[term][0] for term in stacked)
        return TermSum(stacked, np.array([state.mean for state in states]) - shift)


def _slope(y: np.ndarray, x: np.ndarray) -> float:
    """Of the least-squares line of y on x."""
    centred = x - x.mean()
    return float(y @ centred / (centred @ centred))


def _slices(terms: list[Term]) -> dict[Term, slice]:
    """Where each term's features lie, when the terms are side by side."""
    ends = np.cumsum([term.width for term in terms], dtype=int).tolist()
    return {term: slice(end - term.width, end) for term, end in zip(terms, ends, strict=True)}


def _places(rows: dict[Term, slice], terms: list[Term]) -> np.ndarray:
    """The numbers of these terms' features, given where each term lies."""
    return np.array([i for term in terms for i in range(rows[term].start, rows[term].stop)], int)
