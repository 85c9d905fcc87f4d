"""The command line of `agl import`."""

import argparse
import asyncio
import contextlib
import itertools
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from typing import TextIO

from agl import AGLError, UsageError
from agl.plugin import reaches
from agl_command_import._conversations import Conversation, conversations, link, score_names
from agl_command_import._output import Output
from agl_command_import._reading import read_file
from agl_command_import._records import LeftOut, plural
from agl_command_import._spool import Spool

_FILES = ("tasks.jsonl", "chats.jsonl")
_MASKED = {"KEY": "keys", "EMAIL": "e-mail addresses", "CARD": "cards", "PHONE": "phone numbers"}


class Import:
    """turn an agent's traces or logs into tasks and chats"""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("files", nargs="+", type=Path, metavar="FILE", help="traces, and any files of scores")
        add("--out", required=True, type=Path, metavar="DIR", help=f"gets {' and '.join(_FILES)}")
        add("--score", metavar="NAME", help="which score to use, if the traces have several")
        add("--min-score", type=float, metavar="X", help="keep conversations that scored X or more")
        add("--max-score", type=float, metavar="X", help="keep conversations that scored X or less")
        add("--system", metavar="TEXT", help="keep conversations whose system prompt holds this")
        add("--no-mask", action="store_true", help="keep keys, addresses, cards and phone numbers")

    async def run(self, args: argparse.Namespace) -> None:
        for path in (args.out / name for name in _FILES):
            if path.exists():
                raise UsageError(f"{path} exists: delete it, or choose another --out")
        try:
            with contextlib.closing(work := _import(args)):
                for _ in itertools.islice(work, 0, None, 100):
                    await asyncio.sleep(0)  # Ctrl-C arrives only here
        except asyncio.CancelledError:
            raise AGLError("interrupted, and nothing was written") from None
        except OSError as error:
            raise UsageError(f"{args.out}: cannot be written ({error.strerror})") from None
        except sqlite3.OperationalError as error:
            raise AGLError(f"the temporary file failed ({error}): set TMPDIR") from None


def _import(args: argparse.Namespace) -> Generator[None, None, None]:
    left_out, calls = LeftOut(), Counter[str]()
    with contextlib.ExitStack() as stack:
        stack.callback((spool := Spool()).db.close)
        for path in args.files:
            yield from read_file(path, spool, left_out, calls)
        if not calls.total() and not left_out.counts:
            raise UsageError("these traces hold no model calls: export their LLM spans too")
        spool.add_waiting(left_out)
        yield from link(spool)
        name = _score_name(args, names := score_names(spool))
        args.out.mkdir(parents=True, exist_ok=True)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=args.out)))
        with _opened(folder / _FILES[0]) as tasks, _opened(folder / _FILES[1]) as chats:
            output = Output(tasks, chats, spool, left_out, mask=not args.no_mask)
            for each in conversations(spool, name):
                if why := _why_not(each, args):
                    left_out.add("conversation", why, each.place)
                else:
                    output.add(each)
                yield
        if not output.written:
            raise UsageError("\n".join(["no conversation is left. Left out:", *left_out.lines()]))
        for file in _FILES:
            (folder / file).replace(args.out / file)
    print("Read", ", ".join(f"{plural(n, 'call')} ({kind})" for kind, n in (+calls).items()))
    for kind, file in zip(("task", "chat"), _FILES, strict=True):
        print(f"Wrote {plural(output.written[kind], kind)} to {args.out / file}")
    if output.masked:
        print("Masked", ", ".join(f"{_MASKED[kind]}: {n}" for kind, n in output.masked.items()))
    if left_out.counts:
        print("Left out:", *left_out.lines(), sep="\n")
    if names and not name:
        print(f"The tasks have no score: choose one of {names} with --score")


def _opened(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", newline="\n")


def _score_name(args: argparse.Namespace, names: list[str]) -> str | None:
    """Scores of two names are never mixed: one may be helpfulness, and the other toxicity."""
    name = args.score or (names[0] if len(names) == 1 else None)
    if name not in names and (name or (args.min_score, args.max_score) != (None, None)):
        if not names:
            raise UsageError("these traces have no scores: pass the file that holds them too")
        raise UsageError(f"give --score one of the traces' scores: {names}")
    return name


def _why_not(conversation: Conversation, args: argparse.Namespace) -> str | None:
    if args.system and args.system not in conversation.system:
        return "another system prompt"
    if args.min_score is None and args.max_score is None:
        return None
    if (score := conversation.score) is None:
        return "no score"
    if args.min_score is not None and not reaches(score, args.min_score):
        return f"a score under {args.min_score:g}"
    if args.max_score is not None and not reaches(args.max_score, score):
        return f"a score over {args.max_score:g}"
    return None
