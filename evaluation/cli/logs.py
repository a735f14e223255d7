"""From a file or a Parquet folder, and the roles of its columns, to a log in memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from cme.data.columns import combined
from cme.data.counts import People
from evaluation.cli import vw
from evaluation.cli.messages import FILE_ROWS
from evaluation.cli.roles import Role, Roles
from evaluation.cli.running import progress
from evaluation.cli.scorecards import outcome_columns
from evaluation.report.logs import LogColumns
from evaluation.report.privacy.redaction import Redactor
from evaluation.tables import ReadOptions
from evaluation.tables.names import Request, SeveralColumns, fold, match_columns
from evaluation.tables.preview import date_columns, first_rows
from evaluation.tables.read import read_requested

CONNECT_SECONDS = 10
_UNADJUSTED = ("--by", "--groups")
"""A date under one of these flags alone is not adjusted for, so it is checked too."""


@dataclass(frozen=True, kw_only=True)
class LoadedLog:
    """A log that has been read.

    Attributes:
        covariates: The context, and after it any other covariates: a pandas frame, a Dask frame
            for a folder, or None if there are none.
        frame: Every other column that has a role, in memory, under the name that its flag gave.
        columns: The columns that all estimators take, by role.
        is_vw: Whether the file is a Vowpal Wabbit log.
    """

    path: Path
    options: ReadOptions
    roles: Roles
    covariates: Any
    frame: pd.DataFrame
    columns: LogColumns
    is_vw: bool = False

    def read_more(self, role: Role) -> pd.DataFrame:
        """Read the file again with one more role, and return that role's columns."""
        roles = replace(self.roles, others=[*self.roles.others, role])
        roles = replace(roles, outcome_may_be_many=False, checks_dates=False, unused_dates=())
        return load(self.path, self.options, roles, is_vw=self.is_vw).frame[list(role.names)]


def load(
    path: Path, options: ReadOptions, roles: Roles, *, anytime: bool = False, is_vw: bool = False
) -> LoadedLog:
    """Read and check the columns that `roles` names."""
    progress("Reading the log")
    allowed = None
    if is_vw:
        frame, roles, allowed = vw.read(path, options, roles)
        covariates = frame[list(roles.context)] if roles.context else None
        action = frame[vw.ACTION]
    else:
        try:
            found = _with_found_columns(path, options, roles)
            covariates, frame = _read(path, options, found)
            action = one_or_many(frame[list(found.action.names)])
        except SeveralColumns as several:
            if not (roles.action_may_be_crossed and several.text in roles.action.names):
                raise
            # Each combination of these columns is an arm.
            roles = replace(roles, action=replace(roles.action, names=several.names))
            roles.check()
            found = _with_found_columns(path, options, roles)
            covariates, frame = _read(path, options, found)
            action = combined(frame[list(several.names)], "treatment").rename(several.text)
        roles = found

    if roles.allowed is not None:
        allowed = by_action(frame, [roles.allowed], roles.names(), "--allowed")[roles.allowed]
    context = covariates
    if covariates is not None and len(roles.names("covariate")) > len(roles.context):
        context = covariates.iloc[:, : len(roles.context)] if roles.context else None
    columns = LogColumns(
        context=context,
        outcome=frame[roles.outcomes[0]],
        metrics=frame[list(roles.metrics)] if roles.metrics else None,
        action=action,
        propensity=frame.get(roles.propensity),
        groups=_groups(frame, roles),
        weight=frame.get(roles.weight),
        counts=frame.get(roles.counts),
        time=frame.get(roles.time),
        allowed=allowed,
        randomized=roles.randomized,
        anytime=anytime,
        redactor=_redactor(covariates, frame, roles),
    )
    return LoadedLog(
        path=path,
        options=options,
        roles=roles,
        covariates=covariates,
        frame=frame,
        columns=columns,
        is_vw=is_vw,
    )


def _with_found_columns(path: Path, options: ReadOptions, roles: Roles) -> Roles:
    """The roles with what only the file can say: the outcome's columns, and the unused dates."""
    is_list = roles.outcome_may_be_many and any(mark in roles.outcome for mark in ',*"')
    if not (is_list or roles.checks_dates):
        return roles
    known = [name for role in roles.each if role.flag != "--outcome" for name in role.names]
    top = first_rows(path, Request(known if is_list else [*known, roles.outcome]), options)
    if is_list:
        names = outcome_columns(roles.outcome, top.column_names, taken=known)
        roles = replace(roles, outcome=names[0], metrics=names if len(names) > 1 else ())
        roles.check()
    if roles.checks_dates and top.column_names:
        match_columns(roles.ignored_dates, top.column_names)
        prefixes = tuple(map(fold, _prefixes(roles)))
        adjusted = [n for role in roles.each if role.flag not in _UNADJUSTED for n in role.names]
        dates = date_columns(top, but=[*adjusted, *roles.ignored_dates])
        as_typed = {fold(name): name for name in known}
        unused = [as_typed.get(fold(n), n) for n in dates if not fold(n).startswith(prefixes)]
        roles = replace(roles, unused_dates=unused)
    return roles


def _prefixes(roles: Roles) -> list[str]:
    return [*roles.prefixes, *([] if roles.allowed is None else [roles.allowed])]


def _groups(frame: pd.DataFrame, roles: Roles) -> pd.Series | None:
    groups = frame.get(roles.groups)
    if groups is None or roles.groups_before is None:
        return groups
    parts = groups.astype(str).str.partition(roles.groups_before)
    if not (parts[1] != "").any():
        raise ValueError(f"No cell of --groups holds the text {roles.groups_before!r}.")
    return parts[0].rename(f"{groups.name} (before {roles.groups_before!r})")


def _redactor(covariates: Any, frame: pd.DataFrame, roles: Roles) -> Redactor:
    """From every column that has a role."""
    others = frame[[name for name in dict.fromkeys(roles.names()) if name not in roles.context]]
    return Redactor.of([others] if covariates is None else [covariates, others])


def one_or_many(frame: pd.DataFrame) -> pd.Series | pd.DataFrame:
    """A frame of one column as that column, and any other as it is."""
    return frame.squeeze(axis="columns")


def by_action(
    frame: pd.DataFrame, prefixes: Sequence[str], other_roles: Sequence[str], flag: str
) -> dict[str, pd.DataFrame]:
    """For each prefix of a `flag`, its columns under the names of their actions.

    A column belongs to the longest prefix that it starts with, unless it is in `other_roles`.
    """
    columns: dict[str, list[str]] = {prefix: [] for prefix in prefixes}
    for name in frame.columns:
        matching = [prefix for prefix in prefixes if name.startswith(prefix)]
        if matching and name not in other_roles:
            columns[max(matching, key=len)].append(name)

    tables = {}
    for prefix, names in columns.items():
        if not names:
            raise ValueError(f"{flag} {prefix!r} matches only columns with other roles.")
        actions = [name.removeprefix(prefix).strip() for name in names]
        tables[prefix] = frame[names].set_axis(actions, axis="columns")
    return tables


def _read(path: Path, options: ReadOptions, roles: Roles) -> tuple[Any, pd.DataFrame]:
    """The covariates and a frame with the other columns. Cell counts become a row a person."""
    covariates, frame = _read_rows(path, options, roles)
    if roles.counts is None:
        return covariates, frame
    people = People.of(frame[roles.counts])
    FILE_ROWS.set(people.rows)
    if covariates is not None:
        covariates = people.repeated(covariates.compute() if path.is_dir() else covariates)
    frame[roles.counts] = 1
    return covariates, people.repeated(frame)


def _read_rows(path: Path, options: ReadOptions, roles: Roles) -> tuple[Any, pd.DataFrame]:
    """The covariates, which for a folder stay on disk, and a frame with the other columns."""
    covariates = roles.names("covariate")
    request = Request(
        context=[*covariates[len(roles.context) :], *roles.names("any")],
        numeric=roles.names("number"),
        labels=roles.names("label"),
        prefixes=_prefixes(roles),
        gaps=roles.outcomes if roles.outcome_may_be_missing else [],
        ordered=[name for name in roles.unused_dates if name not in roles.names()],
    )
    if path.is_dir():
        from evaluation.tables.folder import read_folder

        return read_folder(path, covariates, request, options)
    frame = read_requested(
        path, replace(request, context=[*roles.context, *request.context]), options
    )
    return frame[covariates] if covariates else None, frame


@contextmanager
def cluster(path: Path, scheduler: str | None) -> Iterator[None]:
    """While this is open, Dask works on the scheduler, if one is named."""
    if scheduler is None:
        yield
        return
    if not path.is_dir():
        raise ValueError(f"--scheduler needs a folder of Parquet files; {str(path)!r} is not one.")
    from evaluation.tables.folder import require_dask

    require_dask("dask", "distributed")
    from distributed import Client

    try:
        client = Client(scheduler, timeout=CONNECT_SECONDS)
    except (OSError, ValueError) as error:
        problem = f"No Dask scheduler answers at --scheduler {scheduler!r}: {error}"
        raise ValueError(problem) from None
    with client:
        yield
