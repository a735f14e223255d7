"""A Vowpal Wabbit log on the command line. It says itself which part is the action, the reward and
the probability, so it needs no flag for them."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evaluation.cli import options
from evaluation.cli.roles import Role, Roles
from evaluation.tables import ReadOptions, match_columns

if TYPE_CHECKING:
    import pandas as pd

ACTION, REWARD, PROBABILITY, WEIGHT = "action", "reward", "probability", "weight"
POLICY, TIMESTAMP, ORDER = "policy", "Timestamp", "event"
_OWN_COLUMNS = (ACTION, REWARD, PROBABILITY, WEIGHT, POLICY, TIMESTAMP, ORDER)
_NOT_FOR_VW = (
    "propensity",
    "weight",
    "minimize",
    "action_type",
    "source",
    "scheduler",
    "items",
    "counts",
    "allowed",
)
FEWEST_LEVELS_OF_AN_ID = 20
EVENTS_AN_ACTION = 50  # a shorter log cannot be cut into periods


def is_vw_log(command: Any) -> bool:
    """Whether `cme evaluate` or `cme learn` was given such a log. If so, flags that contradict
    it are refused. Any other log needs --action and --outcome."""
    from evaluation.vw.read import looks_like_vw

    named = options.given_flags(command, ["action", "outcome"])
    if named:
        is_vw = ".vw" in command.path.suffixes[-2:]
    else:
        is_vw = looks_like_vw(command.path, command.reading.encoding)
    if not is_vw:
        for flag in ("--action", "--outcome"):
            if flag not in named:
                options.require(flag)
        return False
    reading = [name for name in vars(command.reading) if name != "encoding"]
    unused = [
        *named,
        *options.given_flags(command, _NOT_FOR_VW),
        *options.given_flags(command.episodes),
        *options.given_flags(command.reading, reading),
    ]
    if unused:
        raise ValueError(
            f"{unused[0]} does not apply to a Vowpal Wabbit log, which gives each event's action, "
            "cost and probability. Leave it out."
        )
    return True


def read(
    path: Path, reading: ReadOptions, roles: Roles
) -> "tuple[pd.DataFrame, Roles, pd.DataFrame | None]":
    """The log as a table, the roles with what the file adds to them, and the open actions, unless
    all were always open.

    By default the context is every feature, and the time is the timestamp or the events' order:
    such a logger learns as it goes.
    """
    import pandas as pd

    from evaluation.vw.read import read_vw

    log = read_vw(path, encoding=reading.encoding)
    features = log.context.rename(columns={name: f"feature.{name}" for name in _OWN_COLUMNS})
    order = pd.Series(range(len(log.action)), name=ORDER)
    own = [log.action, log.outcome, log.propensity, log.weight, log.policy, log.time, order]
    table = pd.concat([features, *(column for column in own if column is not None)], axis=1)

    matches = match_columns(roles.names(), table.columns)
    table = table.assign(**{asked: table[name] for asked, name in matches.items() if asked != name})
    others = list(roles.others)
    if roles.time is None and len(order) >= EVENTS_AN_ACTION * log.action.nunique():
        others.append(Role.single("--time", ORDER if log.time is None else TIMESTAMP, "any"))
    roles = replace(
        roles,
        context=roles.context or _without_ids(features),
        propensity=PROBABILITY,
        weight=None if log.weight is None else WEIGHT,
        others=others,
    )
    return table, roles, None if log.allowed.all(axis=None) else log.allowed


def _without_ids(features: "pd.DataFrame") -> list[str]:
    """The features' names, but for categories in which most events have a level of their own."""
    kept = []
    for name, column in features.items():
        most = max(FEWEST_LEVELS_OF_AN_ID, len(column) / 2)
        if column.dtype == "category" and column.nunique() > most:
            warnings.warn(f"{name!r} is like an id, and is left out of the context.", stacklevel=2)
        else:
            kept.append(name)
    return kept
