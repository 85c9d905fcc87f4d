"""One SQLite connection on one thread. Writes that wait together are committed together."""

import asyncio
import contextlib
import os
import queue
import sqlite3
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from agl._contracts.errors import AGLError

T = TypeVar("T")
_MAX_GROUP = 256


class _Job(NamedTuple):
    work: Callable[[sqlite3.Connection], Any]
    writes: bool
    future: Future[Any]


class Database:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.read_only = path.exists() and not all(
            os.access(p, os.W_OK) for p in (path, path.parent)
        )
        uri = path.resolve().as_uri()
        if self.read_only:  # it cannot make the files of WAL mode, but must read any that are there
            uri += "?mode=ro" if Path(f"{path}-wal").exists() else "?immutable=1"
        self._db, self._reader = (
            sqlite3.connect(
                uri, timeout=60, isolation_level=None, check_same_thread=False, uri=True
            )
            for _ in range(2)
        )
        self._db.row_factory = self._reader.row_factory = sqlite3.Row
        self._db.execute("PRAGMA synchronous = FULL")
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="agl-sqlite", daemon=True)
        self._thread.start()

    async def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await self._submit(work, writes=False)

    def peek(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """A quick read on the caller's thread. In WAL mode it never waits for a writer."""
        try:
            return work(self._reader)
        except sqlite3.Error as error:
            raise AGLError(f"the store {self._path} failed: {error}") from None

    async def write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await self._submit(work, writes=True)

    async def rows(self, sql: str, *parameters: Any) -> list[sqlite3.Row]:
        return await self.read(lambda db: db.execute(sql, parameters).fetchall())

    async def close(self) -> None:
        self._closed = True
        self._reader.close()
        self._jobs.put(None)
        await asyncio.to_thread(self._thread.join)

    async def _submit(self, work: Callable[[sqlite3.Connection], T], *, writes: bool) -> T:
        if self._closed:
            raise AGLError(f"the store {self._path} is closed")
        job = _Job(work, writes, Future())
        job.future.set_running_or_notify_cancel()  # once queued it runs, even if its caller left
        self._jobs.put(job)
        return await asyncio.wrap_future(job.future)

    def _serve(self) -> None:
        while True:
            group = [self._jobs.get()]
            while len(group) < _MAX_GROUP and not self._jobs.empty():
                group.append(self._jobs.get())
            jobs = [job for job in group if job]
            try:
                results = self._run_group(jobs)
            except sqlite3.Error as error:
                with contextlib.suppress(sqlite3.Error):
                    self._db.rollback()
                results = [(None, AGLError(f"the store {self._path} failed: {error}"))] * len(jobs)
            for job, (value, error) in zip(jobs, results, strict=True):
                if error:
                    job.future.set_exception(error)
                else:
                    job.future.set_result(value)
            if None in group:
                self._db.close()
                return

    def _run_group(self, jobs: list[_Job]) -> list[tuple[Any, Exception | None]]:
        results: list[tuple[Any, Exception | None]] = []
        for job in jobs:
            if job.writes:
                if not self._db.in_transaction:
                    self._db.execute("BEGIN IMMEDIATE")
                self._db.execute("SAVEPOINT job")
            try:
                results.append((job.work(self._db), None))
            except sqlite3.Error:
                raise
            except Exception as error:  # a refusal undoes its own job alone
                if job.writes:
                    self._db.execute("ROLLBACK TO job")
                results.append((None, error))
        self._db.commit()
        return results
