"""`gradward data`: where data came from, and what is wrong with it."""

import typer

from gradward._cli.scan import scan

data = typer.Typer(
    name="data",
    help="Prove where data came from, and find what is wrong with it.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
data.command()(scan)
