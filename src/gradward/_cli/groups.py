"""Groups of commands, whose help is plain text under every release of typer."""

import inspect
from typing import Any, cast

import typer
from typer.core import TyperArgument, TyperCommand


class _Command(TyperCommand):
    """Typer 0.20, the last that Flower allows, escapes `[required]` and loses the help of arguments."""

    def get_help(self, ctx: Any) -> str:
        declared = inspect.get_annotations(inspect.unwrap(cast(Any, self.callback)))
        for each in self.params:
            if isinstance(each, TyperArgument) and each.name:
                each.help = declared[each.name].__metadata__[0].help
        return super().get_help(ctx).replace("\\[", "[")

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Later releases put each in braces, as if it were a choice."""
        return ["[OPTIONS]", *(str(each.metavar) for each in self.params if isinstance(each, TyperArgument))]

    def format_arguments(self, ctx: Any, formatter: Any) -> None:
        """Typer lists them itself, and click 8.5 would do so again."""

    def get_short_help_str(self, limit: int = 0) -> str:
        """The whole first sentence, which a list of commands would cut off."""
        return super().get_short_help_str(200)


class Group(typer.Typer):
    def __init__(self, name: str, purpose: str, **settings: Any) -> None:
        super().__init__(name=name, help=purpose, no_args_is_help=True, rich_markup_mode=None, **settings)

    def command(self, name: str | None = None, **settings: Any) -> Any:
        return super().command(name, cls=_Command, **settings)
