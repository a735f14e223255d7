"""The search itself: screen the residuals, choose among the candidates, refit, and go round again.

A term that adds a to the outcome and b to the action biases an estimate by a · b, and
4ab = (a + b)² − (a − b)². So after the outcome, the search turns to the sum of the two standardised
residuals, and then to their difference. A confounder that is too faint to show in either one
alone has twice the evidence there.

A term that is found that way must still show a little in the outcome alone. One that moves only
the action biases nothing, and balancing it would only make the weights noisier.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from cme.features.levels import Categories
from cme.features.screening import telling_columns
from cme.features.search import levels, screens
from cme.features.search.directions import Pursuit
from cme.features.search.fit import FitState, TermFit
from cme.features.search.found import FoundTerms
from cme.features.search.refine import finer, jumps, moved_cuts
from cme.features.search.sample import SearchSample
from cme.features.search.screens import Candidates
from cme.features.search.shortlist import shortlist
from cme.features.terms import Term

OUTCOME_ROUNDS = 6  # at most
ACTION_ROUNDS = 2  # at most, for each of the sum and the difference
EARLY_ROUNDS = 2  # in which triples of columns are screened
MEAN_EVIDENCE = 0.3  # in nats: what a confounder must show in the outcome's mean
OTHER_EVIDENCE = 2.0  # or else in its dispersion, or in another column of y
LEAST_GAIN = 15.0  # in χ²: a round that lowers the squared residuals by less ends the search
SEARCHED_COLUMNS = 120  # the pairs grow as their square
LEVEL_ACTIONS = 12  # columns of the action, at most, whose level effects become features
DOUBLE_ROWS = 1_500  # up to so many rows, float32 would save little
EXACT = 1e-3  # in standard deviations: a fit that leaves less has nothing more to find


def find_terms(
    x: np.ndarray,
    action: np.ndarray,
    y: np.ndarray,
    *,
    other_outcomes: np.ndarray,
    categories: Categories,
    groups: np.ndarray | None,
    most_features: int,
    names_groups: bool = False,
) -> FoundTerms:
    """The terms of z = [x, action] that predict the outcome, or that confound it.

    Args:
        x: (n, d) encoded contexts, in random order.
        action: (n, m), the action as numbers.
        y: (n,), the standardised outcome.
        other_outcomes: (n, q). The weights also serve these and the distribution of y, so a term
            that predicts them is kept too.
        categories: The columns that may have level effects.
        groups: (n,) labels of rows that are not independent.
        names_groups: Whether a category may name the groups, so that each gets a level effect.
        most_features: The most that the terms may have together.
    """
    n, d = x.shape
    dtype = np.float64 if n <= DOUBLE_ROWS else np.float32
    z = np.empty((n, d + action.shape[1]), dtype, order="F")
    z[:, :d] = x
    z[:, d:] = action
    y = y.astype(dtype)
    searched = _searched_columns(z, y, n_context=d, categories=categories)
    sample = SearchSample.of(z, searched, n_context=d, groups=groups, names_groups=names_groups)
    lines = [j for j in searched.tolist() if j not in categories.indicators]

    # The outcome, given the context and the action.
    outcome = TermFit.of_lines(sample, lines)
    outcome_state = TermSearch.of(outcome, categories, most_features).run(y, is_outcome=True)
    terms = [*outcome.costs, *outcome.sure_lines(outcome_state)]

    # The action, given the context and the terms so far.
    action_fit = outcome.of_context()
    contrast = _contrast(action_fit, z[:, searched[searched >= d]])
    if contrast is not None:
        search = TermSearch.of(action_fit, categories, most_features)
        dispersion = np.abs(outcome_state.residuals)
        others = [
            outcome.solve((other - other.mean()).astype(dtype), with_link=False)
            for other in (dispersion, *other_outcomes.T)
        ]
        for sign in 1, -1:  # the sum of the two residuals, and then their difference
            known = set(action_fit.costs)
            action_state = action_fit.solve(contrast)
            target = action_state.working / action_state.residual_std
            target += sign * outcome_state.residuals / max(outcome_state.residual_std, EXACT)
            state = search.run(target, is_outcome=False)
            new = [term for term in action_fit.costs if term not in known]
            new += action_fit.sure_lines(state)
            terms += _moving_outcomes(new, outcome, mean=outcome_state, others=others)

    # Level effects need the action's residuals, and so a fit to each of its columns.
    by_level = z.T[d : d + LEVEL_ACTIONS] if action_fit.level_terms else z.T[:0]
    kept_lines = [line for line in action_fit.lines if line in terms]
    return FoundTerms(
        terms=_first(list(dict.fromkeys(terms)), n_features=most_features + len(lines)),
        level_terms=action_fit.level_terms,
        clustered=levels.clustered_columns(action_fit, kept_lines),
        outcome=outcome.term_sum([outcome_state]),
        link=outcome_state.link,
        action=action_fit.term_sum([action_fit.solve(each, with_link=False) for each in by_level]),
        importances=outcome.importances(outcome_state),
        unshared=sum(_by_action(outcome, outcome_state), outcome_state.residuals),
    )


def _moving_outcomes(
    terms: list[Term], fit: TermFit, *, mean: FitState, others: list[FitState]
) -> list[Term]:
    """Those of the `terms` that would add to the `fit` to the outcome's `mean`, or more plainly to
    its fit to one of the `others`: the outcome's dispersion, and the other columns of y."""
    evidences = fit.evidence_beside(terms, [mean, *others])
    is_kept = (evidences[:, 0] > MEAN_EVIDENCE) | np.any(evidences > OTHER_EVIDENCE, axis=1)
    return [term for term, kept in zip(terms, is_kept, strict=True) if kept]


def _by_action(fit: TermFit, state: FitState) -> list[np.ndarray]:
    """The parts of the fit, each (n,), of the terms that read a discrete action."""
    flags = {flag.index for flag in fit.sample.action_flags}
    return [part for term, part in fit.parts(state).items() if term.columns & flags]


def _first(terms: list[Term], *, n_features: int) -> list[Term]:
    """The leading terms that have at most `n_features` together."""
    ends = np.cumsum([term.width for term in terms])
    return terms[: np.searchsorted(ends, n_features, "right")]


def _searched_columns(
    z: np.ndarray, y: np.ndarray, *, n_context: int, categories: Categories
) -> np.ndarray:
    """The numbers of the columns of z that vary, leaving out rare levels. Of a wide table, they are
    those that say most of y and of the action."""
    is_used = np.ptp(z, axis=0) > 0
    for level in categories.declared:
        columns = np.array(level.columns)
        rarer = np.argsort(-np.sum(z[:, columns] > 0, axis=0), kind="stable")[
            levels.LEVEL_COLUMNS :
        ]
        is_used[columns[rarer]] = False
    is_used[categories.keys] = False
    context = np.flatnonzero(is_used[:n_context])
    action = n_context + np.flatnonzero(is_used[n_context:])
    if len(action) > SEARCHED_COLUMNS // 2:
        action = action[telling_columns(z[:, action], y[:, None], SEARCHED_COLUMNS // 2)]
    if len(context) > SEARCHED_COLUMNS:
        targets = np.column_stack([y, z[:, action]])
        context = context[telling_columns(z[:, context], targets, SEARCHED_COLUMNS)]
    return np.append(context, action)


def _contrast(fit: TermFit, action: np.ndarray) -> np.ndarray | None:
    """(n,): the weighted sum of the (n, m) action's columns that the fit predicts best. It is None
    if there is no action or no context to search."""
    if not action.shape[1] or not fit.sample.columns:
        return None
    centred = (action - action.mean(axis=0)) / action.std(axis=0)
    if action.shape[1] == 1 or not len(fit.gram):
        return centred[:, 0]
    cross = fit.cross(centred)
    axis = np.linalg.eigh(cross.T @ fit.ridge().solve(cross))[1][:, -1]
    axis = axis * np.sign(axis[np.abs(axis).argmax()])  # an eigenvector's sign is arbitrary
    return centred @ axis.astype(centred.dtype)


@dataclass(eq=False)
class TermSearch:
    """Grows a `fit`, in place. `refined` holds the terms whose finer forms have been offered."""

    fit: TermFit
    categories: Categories
    most_features: int
    pursuit: Pursuit
    refined: set[Term]

    @classmethod
    def of(cls, fit: TermFit, categories: Categories, most_features: int) -> TermSearch:
        """A search that goes on from the terms that the `fit` has."""
        return cls(
            fit, categories, most_features, pursuit=Pursuit.of(fit.sample), refined=set(fit.costs)
        )

    def run(self, target: np.ndarray, *, is_outcome: bool) -> FitState:
        """Adds terms for the (n,) `target` until a round finds little more, and gives the fit."""
        fit = self.fit
        solve = partial(self.fit.solve, target, with_link=is_outcome)
        state = solve()
        if levels.add_shifts(fit, state, self.categories.declared, levels.CATEGORY_ERRORS):
            state = solve()
        if not fit.sample.columns:
            return state
        for number in range(OUTCOME_ROUNDS if is_outcome else ACTION_ROUNDS):
            std_before = state.residual_std
            width_before = len(fit.gram)
            if std_before < EXACT:
                break
            candidates = self._candidates(state, is_early=is_outcome and number < EARLY_ROUNDS)
            if candidates:
                fit.choose(candidates, state, self.most_features)
                state = solve()
            # A whole number is tested for level effects only once its curve has been fitted.
            if levels.add_any(fit, state, self.categories):
                state = solve()
            # A fit that drops features may leave more error, and still be the better one.
            n_dropped = max(width_before - len(fit.gram), 0)
            chi2 = fit.sample.n_rows * (1 - (state.residual_std / std_before) ** 2)
            if chi2 + n_dropped < LEAST_GAIN:
                break
        return solve() if levels.add_crossings(fit, state, self.categories) else state

    def _candidates(self, state: FitState, *, is_early: bool) -> Candidates:
        """The terms that one round's screens offer to the selection, each with its cost."""
        fit = self.fit
        sample = fit.sample
        residuals = state.residuals / state.residual_std
        parts = {term: part / state.residual_std for term, part in fit.parts(state).items()}
        interactions = screens.pair_tests(sample, residuals)

        new = screens.curves(sample, residuals)
        new |= screens.pairs(sample, residuals, interactions)
        new |= screens.grown(sample, residuals, parents=parts, costs=fit.costs)
        new |= self.pursuit.candidates(residuals, slopes=fit.slopes(state), pairs=interactions)
        if is_early:
            new |= screens.triples(sample, residuals)
        new |= finer(fit, {term: parts[term] for term in parts if term not in self.refined})
        self.refined |= parts.keys()

        # These differ little from terms of the fit, so the residuals alone cannot judge them.
        moved = moved_cuts(fit, state) | jumps(fit, state) | self.pursuit.moved(residuals, parts)
        return shortlist(new, fit, state) | moved
