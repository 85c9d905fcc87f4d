"""The command line of `agl report`."""

import argparse
from pathlib import Path

import jinja2

from agl import UsageError
from agl.plugin import StoredRun, masked_settings
from agl_command_report._contents import contents


class Report:
    """write a run's result as one page to send to a colleague"""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("run", type=Path, metavar="RUN", help="a run folder")
        add("out", type=Path, metavar="OUT.html", help="the page to write")
        add(
            "--examples",
            type=int,
            default=5,
            metavar="N",
            help="fixed tasks to show, and broken ones. Default: %(default)s",
        )

    async def run(self, args: argparse.Namespace) -> None:
        if args.out.suffix.lower() not in (".html", ".htm"):
            raise UsageError(f"{args.out}: the page's name must end in .html")
        if args.examples < 0:
            raise UsageError("--examples must be 0 or more")
        async with StoredRun.open(args.run) as run:
            shown = await contents(run, args.examples)
        pages = jinja2.Environment(
            loader=jinja2.PackageLoader("agl_command_report", "_templates"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            finalize=_masked,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        page = pages.get_template("report.html").render(shown)
        try:
            args.out.parent.mkdir(parents=True, exist_ok=True)
            args.out.write_text(page, encoding="utf-8", errors="replace")
        except OSError as error:
            raise UsageError(f"{args.out}: cannot be written ({error.strerror})") from None
        print(args.out)


def _masked(value: object) -> object:
    """Every text passes here, so a new part of the page cannot leak a key. Markup is our own."""
    return value if hasattr(value, "__html__") else masked_settings(value)
