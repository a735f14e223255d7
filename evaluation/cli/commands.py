"""The list of commands, and the rules of usage that hold for all of them."""

import copy
from typing import Any

import typer
from typer.core import TyperCommand

from evaluation.cli.apply import apply
from evaluation.cli.deconfound import deconfound
from evaluation.cli.effect import effect
from evaluation.cli.evaluate import evaluate
from evaluation.cli.learn import learn
from evaluation.cli.messages import FLAGS
from evaluation.cli.options import OPTIONAL_NAME, with_shared_flags
from evaluation.cli.running import complain

COMMANDS = (evaluate, effect, learn, apply, deconfound)


class _Command(TyperCommand):
    """Says so when a flag that takes one value gets two. The last wins, so scripts can override."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        bare = {option.opts[0] for option in self.params if option.metavar == OPTIONAL_NAME}
        args = [
            f"{word}=" if word in bare and following.startswith("--") else word
            for word, following in zip(args, [*args[1:], "--"], strict=False)
        ]
        FLAGS.set(self._every_value(ctx, args))
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        result = super().invoke(ctx)
        for flag in (option.opts[0] for option in self.params if not option.multiple):
            values = FLAGS.get()[flag]
            if ignored := " and ".join(repr(v) for v in dict.fromkeys(values) if v != values[-1]):
                text = f"{flag} takes one value, so {values[-1]!r} was used and {ignored} ignored."
                complain(f"{text} Run the command once for each.", "Note")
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


app = typer.Typer(
    help="What would have happened under another policy, from logged data alone.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in COMMANDS:
    app.command(cls=_Command)(with_shared_flags(_command))


def run(arguments: list[str]) -> int:
    try:
        return int(app(arguments or ["--help"], prog_name="cme", standalone_mode=False) or 0)
    except Exception as error:
        # Typer's usage errors have no public base class: it is click's, or a private copy of it.
        if not hasattr(error, "format_message"):
            raise
        complain(error.format_message())
        return 2
