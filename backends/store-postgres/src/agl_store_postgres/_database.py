"""A pool of connections. Each call is one statement, and so one transaction."""

import contextlib
from collections.abc import Iterator
from typing import Any, LiteralString

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import DictRow, dict_row
from psycopg_pool import AsyncConnectionPool, PoolTimeout

from agl import AGLError, UsageError
from agl.plugin import StoreUnavailableError, without_password
from agl_store_postgres._schema import ensure_schema

_Connection = psycopg.AsyncConnection[DictRow]
# What libpq says, with no error code, when waiting would not help.
_REFUSALS = ("authentication failed", "does not exist", "no password supplied", "pg_hba.conf")


class Database:
    def __init__(self, url: str) -> None:
        self._label = without_password(url)
        try:
            given = conninfo_to_dict(url)
        except psycopg.Error:  # its message may quote the password
            raise UsageError(
                "the store is no URL like postgresql://user@host:5432/database"
            ) from None
        # Plans made while a table was small would go on scanning it once it is large.
        self._options: dict[str, Any] = {"autocommit": True, "prepare_threshold": None}
        self._options |= {
            "row_factory": dict_row,
            "connect_timeout": 5,
            "keepalives_idle": 10,
        } | given

    async def open(self) -> None:
        try:
            with self._translated():
                async with await _Connection.connect(**self._options) as db:
                    await ensure_schema(db, self._label)
        except AGLError as error:
            if isinstance(error, StoreUnavailableError) and not any(
                r in str(error) for r in _REFUSALS
            ):
                raise
            raise UsageError(str(error)) from None
        # It gives up on reconnecting early, so that the next call tries at once.
        self._pool = AsyncConnectionPool[_Connection](
            kwargs=self._options, min_size=1, max_size=8, timeout=3, reconnect_timeout=1, open=False
        )
        await self._pool.open()

    async def close(self) -> None:
        await self._pool.close()

    async def run(self, sql: LiteralString, **values: Any) -> list[DictRow]:
        with self._translated():
            async with self._pool.connection() as db:
                cursor = await db.execute(sql, values)
                return await cursor.fetchall() if cursor.description else []

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (psycopg.Error, PoolTimeout) as error:
            cause = " ".join(str(error).split())
            # Deadlocks, shutdowns and lost connections are operational. So is a full disk.
            if isinstance(error, psycopg.OperationalError | psycopg.errors.ReadOnlySqlTransaction):
                raise StoreUnavailableError(f"{self._label} does not answer ({cause})") from None
            raise AGLError(f"the store {self._label} failed: {cause}") from None
