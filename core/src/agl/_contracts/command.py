"""A command adds a subcommand to `agl`."""

import argparse
from typing import Protocol


class Command(Protocol):
    """Built with no arguments, only when it is chosen. Its docstring is its help."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None: ...

    async def run(self, args: argparse.Namespace) -> None:
        """Cancelled by Ctrl-C or SIGTERM, which is a clean end. Raises UsageError for a mistake."""
        ...
