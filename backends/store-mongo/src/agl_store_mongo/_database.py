"""The connection, the collections with their format version, and the server's clock."""

import datetime
import functools
import time
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

import pymongo
from bson.errors import BSONError
from pymongo import IndexModel, errors

from agl import AGLError, UsageError
from agl.plugin import StoreUnavailableError, without_password

FORMAT = 3
Document = dict[str, Any]
P = ParamSpec("P")
T = TypeVar("T")

_RUNNING = {"partialFilterExpression": {"status": "running"}}
_INDEXES = {
    "rollouts": [
        IndexModel(["run", "position"]),
        IndexModel(["run", "status", "position"]),
        IndexModel(["run", "step", "position"]),
        IndexModel(["run", "dropped", "position"]),
        IndexModel("attempts.id"),
        IndexModel("key_hash", **_RUNNING),
    ],
    "spans": [IndexModel(["attempt_id", "id"], unique=True)],
    "resources": [IndexModel(["run", "name", "version"], unique=True)],
    "metrics": [IndexModel(["run", "step", "name"], unique=True)],
}
# Shutting down, interrupted, or no longer the primary.
_TRANSIENT_CODES = (91, 189, 262, 11600, 11602, 13436)


def _is_transient(error: Exception) -> bool:
    if isinstance(error, errors.BulkWriteError):  # with none of these, its write concern failed
        return all(each["code"] in _TRANSIENT_CODES for each in error.details["writeErrors"])
    transient = (errors.ConnectionFailure, errors.WriteConcernError, errors.CursorNotFound)
    return isinstance(error, transient) or getattr(error, "code", None) in _TRANSIENT_CODES


def map_errors(method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return await method(*args, **kwargs)
        except (errors.PyMongoError, BSONError) as error:
            cause = str(error).partition(", full error")[0].partition(" (configured timeouts")[0]
            if _is_transient(error):
                raise StoreUnavailableError(f"MongoDB does not answer ({cause})") from None
            raise AGLError(f"MongoDB failed: {cause}") from None

    return call


class Database:
    def __init__(self, url: str) -> None:
        self._url = url
        self._clock = (0.0, -float("inf"))

    async def open(self) -> None:
        try:
            self._client = pymongo.AsyncMongoClient[Document](
                self._url, readPreference="primary", serverSelectionTimeoutMS=3000
            )
        except (errors.PyMongoError, ValueError):  # its message may quote the password
            raise UsageError(
                "the store is no URL like mongodb://user@host:27017/database"
            ) from None
        try:
            await self._prepare()
        except AGLError as error:
            await self.close()
            kind = StoreUnavailableError if isinstance(error, StoreUnavailableError) else UsageError
            raise kind(f"{without_password(self._url)}: {error}") from None

    async def close(self) -> None:
        await self._client.close()

    async def now(self) -> float:
        """The server's time, so that all clients agree on leases."""
        if time.monotonic() - self._clock[1] > 60:
            local = (await self._db.command("hello"))["localTime"]
            self._clock = (local.replace(tzinfo=datetime.UTC).timestamp(), time.monotonic())
        return self._clock[0] + time.monotonic() - self._clock[1]

    async def reserve(self, count: int) -> range:
        """Positions in the order of enqueuing."""
        end = (await self._upsert_meta({"$inc": {"position": count}}))["position"]
        return range(end - count, end)

    @map_errors
    async def _prepare(self) -> None:
        hello = await self._client.admin.command("hello")
        # With w="majority", a standalone server acknowledges before its journal is written.
        replicated = "setName" in hello or hello.get("msg") == "isdbgrid"
        durable = pymongo.WriteConcern(w="majority" if replicated else 1, j=True)
        self._db = self._client.get_default_database("agl", write_concern=durable)
        self.rollouts, self.spans, self.resources, self.metrics, self.runs, self._meta = (
            self._db[f"agl_{name}"]
            for name in ("rollouts", "spans", "resources", "metrics", "runs", "meta")
        )
        self.images = self._db["agl_images"]
        # Format 2 added the images, and 3 a field of each rollout. Neither needs a rewrite.
        earlier = {"_id": "store", "format": {"$in": [1, 2]}}
        await self._meta.update_one(earlier, {"$set": {"format": FORMAT}})
        version = (await self._upsert_meta({"$setOnInsert": {"format": FORMAT}}))["format"]
        if version != FORMAT:
            raise UsageError(f"store format {version}, but this AGL reads {FORMAT}; upgrade it")
        for name, indexes in _INDEXES.items():
            await self._db[f"agl_{name}"].create_indexes(indexes)

    async def _upsert_meta(self, update: Document) -> Document:
        found = await self._meta.find_one_and_update(
            {"_id": "store"}, update, upsert=True, return_document=True
        )
        assert found
        return found
