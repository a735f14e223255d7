"""A checked log with a treatment, and an instrument or two proxies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cme.data.columns import title
from cme.data.given import Given, gather, table_with
from cme.data.log import Log
from cme.data.roles import RoleColumn, check_variables, encoded, refuse_two_roles
from cme.data.table import TableLike
from cme.errors import Argument, InputError


class CheckedRoles(NamedTuple):
    """A log, its treatment, and the columns of each further role in the order given."""

    log: Log
    treatment: RoleColumn
    roles: list[list[RoleColumn]]

    @property
    def variables(self) -> list[RoleColumn]:
        """The treatment, and then every role's columns."""
        return [self.treatment, *(column for role in self.roles for column in role)]

    def part(self, rows: np.ndarray) -> CheckedRoles:
        def cut(column: RoleColumn) -> RoleColumn:
            return replace(column, values=column.values[rows])

        roles = [list(map(cut, role)) for role in self.roles]
        return CheckedRoles(self.log.part(rows), cut(self.treatment), roles)


def check_roles(
    X: TableLike, given: Given, roles: Mapping[str, TableLike], seed: int, *, compact: bool = False
) -> CheckedRoles:
    """Checks a fit's arguments. `roles` holds the instrument or the proxies, by argument name."""
    required = {"y": given.y, "treatment": given.action, **roles}
    for role, columns in required.items():
        if columns is None:
            raise InputError(Argument(role), " is missing: give its value for each row.")
    common = {
        "y": given.y,
        "treatment": given.action,
        "groups": given.groups,
        "sample_weight": given.sample_weight,
    }
    table, arguments = table_with(X, common | dict(roles))
    arguments = gather(table, **arguments)
    treatments = arguments.pop("treatment")
    given = replace(given, action=treatments, **{n: arguments[n] for n in common if n in arguments})

    treatment, *more = check_variables(given.action, "treatment")
    variables = [check_variables(arguments[role], role) for role in roles]
    action = encoded([treatment]) if treatment.levels is None else treatment.values
    log = Log.check(table, action, given, seed, compact=compact)
    if more or log.y.shape[1] > 1:
        raise InputError(Argument("treatment" if more else "y"), " must be one column here.")
    checked = CheckedRoles(log, treatment, variables)
    refuse_two_roles(log, title(given.y, "y"), checked.variables)
    return checked
