"""Groups of commands, whose help is quick and plain under every release of typer."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import typer
from typer import core

HELP = ["-h", "--help"]
_F = TypeVar("_F", bound=Callable[..., Any])


class _Command(core.TyperCommand):
    """A command whose help is the same under every supported release of typer and click."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """An option whose metavar ends in "..." takes all the words up to the next option."""
        options = [each for each in self.params if isinstance(each, core.TyperOption) and not each.is_flag]
        valued = {name: str(each.metavar).endswith("...") for each in options for name in each.opts}
        return super().parse_args(ctx, _repeated(args, valued) if any(valued.values()) else args)

    def get_help(self, ctx: Any) -> str:
        """Typer 0.20, the last that Flower allows, loses the help of arguments under click 8.5."""
        declared = inspect.get_annotations(inspect.unwrap(cast(Any, self.callback)))
        for each in self._arguments():
            each.help = declared[str(each.name)].__metadata__[0].help
        # It would also import most of rich, only to print `[required]` with a backslash.
        switch, off = ("HAS_RICH", False) if hasattr(core, "HAS_RICH") else ("rich", None)  # As in 0.18.
        had, vars(core)[switch] = vars(core).get(switch), off
        try:
            return super().get_help(ctx)
        finally:
            vars(core)[switch] = had

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Later releases put each in braces, as if it were a choice."""
        return ["[OPTIONS]", *(str(each.metavar) for each in self._arguments())]

    def format_arguments(self, ctx: Any, formatter: Any) -> None:
        """Typer lists them itself, and click 8.5 would do so again."""

    def get_short_help_str(self, limit: int = 0) -> str:
        """The whole first sentence, which a list of commands would cut off."""
        return super().get_short_help_str(200)

    def _arguments(self) -> list[core.TyperArgument]:
        return [each for each in self.params if isinstance(each, core.TyperArgument)]


def _repeated(args: list[str], valued: dict[str, bool]) -> list[str]:
    """`--trust a b` as `--trust a --trust b`. `valued` says which options with a value take several.

    If that would leave the command without an argument, the last such word is its argument.
    """
    owners: dict[int, str] = {}
    owner, waits, has_argument = "", False, False
    for at, word in enumerate(args):
        if waits:
            waits = False
        elif word.startswith("-"):
            name = word.partition("=")[0]
            owner, waits = name if valued.get(name) else "", word in valued
        elif owner:
            owners[at] = owner
        else:
            has_argument = True
    if owners and not has_argument:
        del owners[max(owners)]
    return [f"{owners[at]}={word}" if at in owners else word for at, word in enumerate(args)]


class _Group(core.TyperGroup):
    """A group that answers a request for help without loading what parsing needs."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Answers a bare request for help before parsing, for which later releases load pydantic."""
        if args and args[-1] in HELP:
            asked = ctx
            for word in args[:-1]:
                if not (command := getattr(asked.command, "commands", {}).get(word)):
                    break
                asked = type(ctx)(command, parent=asked, info_name=word)
            else:
                print(asked.get_help(), flush=True)
                ctx.exit()
        return super().parse_args(ctx, args)


class Group(typer.Typer):
    """A group of commands, such as `gradward ca`, with the project's plain help."""

    def __init__(self, name: str, purpose: str, **settings: Any) -> None:
        super().__init__(
            name=name, help=purpose, cls=_Group, no_args_is_help=True, rich_markup_mode=None, **settings
        )

    def command(self, name: str | None = None, **settings: Any) -> Callable[[_F], _F]:
        return super().command(name, cls=_Command, **settings)
