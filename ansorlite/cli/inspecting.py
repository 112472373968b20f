"""The commands that look into a network."""

import typer

app = typer.Typer()
