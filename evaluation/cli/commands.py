"""The list of commands, and the rules of usage that hold for all of them."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand

from evaluation.cli import pipeline
from evaluation.cli.apply import apply
from evaluation.cli.deconfound import DeconfoundCommand
from evaluation.cli.effect import EffectCommand
from evaluation.cli.evaluate import EvaluateCommand
from evaluation.cli.learn import LearnCommand
from evaluation.cli.messages import FILE_ROWS, FLAGS
from evaluation.cli.options import OPTIONAL_NAME, with_flag_groups
from evaluation.cli.running import complain

_MAIN_COLUMNS = ("episode", "step", "context", "action", "treatment", "outcome")


def _through_pipeline(command: type[pipeline.Command]) -> Callable[..., None]:
    """A function that has the command's flags and help, and runs it."""

    @functools.wraps(command, updated=())
    def run_command(**flags: Any) -> None:
        pipeline.run(command(**flags))

    def place(flag: inspect.Parameter) -> int:
        """The main columns come first, then the command's own flags, and then the shared ones."""
        if flag.name in _MAIN_COLUMNS:
            return _MAIN_COLUMNS.index(flag.name) - len(_MAIN_COLUMNS)
        owners = [flag.name in inspect.get_annotations(each) for each in command.__mro__]
        return max(depth for depth, is_owner in enumerate(owners) if is_owner)

    flags = sorted(inspect.signature(command).parameters.values(), key=place)
    run_command.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    return run_command


COMMANDS: dict[str, Callable[..., None]] = {
    "evaluate": _through_pipeline(EvaluateCommand),
    "effect": _through_pipeline(EffectCommand),
    "learn": _through_pipeline(LearnCommand),
    "apply": apply,
    "deconfound": _through_pipeline(DeconfoundCommand),
}


class _FlagParser(TyperCommand):
    """Typer's parser, with two more rules.

    A flag whose metavar is `OPTIONAL_NAME` may stand without a value. A flag that takes one value
    and gets two uses the last, so that scripts can override it, and says so.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        may_stand_bare = {
            option.opts[0] for option in self.params if option.metavar == OPTIONAL_NAME
        }
        args = [
            f"{word}=" if word in may_stand_bare and following.startswith("--") else word
            for word, following in zip(args, [*args[1:], "--"], strict=False)
        ]
        FLAGS.set(self._every_value(ctx, args))
        FILE_ROWS.set(None)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        result = super().invoke(ctx)
        for option in self.params:
            if not option.multiple:
                _note_ignored_values(option.opts[0])
        return result

    def _every_value(self, ctx: Any, args: list[str]) -> dict[str, list[Any]]:
        """What each flag was given, by a parser for which every flag is repeatable."""
        lenient = copy.copy(self)
        lenient.params = [copy.copy(option) for option in self.params]
        for option in lenient.params:
            option.multiple = True
        found = lenient.make_parser(ctx).parse_args(list(args))[0]
        values = {option.opts[0]: found.get(option.name or "") for option in self.params}
        return {flag: value if isinstance(value, list) else [] for flag, value in values.items()}


def _note_ignored_values(flag: str) -> None:
    values = FLAGS.get()[flag]
    ignored = [repr(value) for value in dict.fromkeys(values) if value != values[-1]]
    if ignored:
        complain(
            f"{flag} takes one value, so {values[-1]!r} was used and {' and '.join(ignored)} "
            "ignored. Run the command once for each.",
            label="Note",
        )


app = typer.Typer(
    help="What would have happened under another policy, from logged data alone.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _name, _command in COMMANDS.items():
    app.command(_name, cls=_FlagParser)(with_flag_groups(_command))


def run(arguments: list[str]) -> int:
    """Parse the arguments, run their command, and return its exit status."""
    try:
        return int(app(arguments or ["--help"], prog_name="cme", standalone_mode=False) or 0)
    except Exception as error:
        # Typer's usage errors have no public base class: it is click's, or a private copy of it.
        if not hasattr(error, "format_message"):
            raise
        complain(error.format_message())
        return 2
