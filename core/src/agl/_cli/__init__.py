"""The `agl` command."""

from agl._cli.commands import main

__all__ = ["main"]
