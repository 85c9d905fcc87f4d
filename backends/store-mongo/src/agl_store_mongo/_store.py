"""The store for `mongodb://` URLs. It uses no transactions, so one server is enough."""

import hashlib
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pymongo import UpdateOne

from agl.plugin import (
    Attempt,
    Claim,
    Earnings,
    Filter,
    Outcome,
    Resource,
    Rollout,
    Span,
    StaleAttemptError,
)
from agl_store_mongo import _documents as documents
from agl_store_mongo._database import Database, Document, map_errors

_UNFINISHED = {"$in": ["queued", "running"]}
_WITHOUT_SPANS = {"attempts.spans": False}


def _hash(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def _stale(attempt_id: str) -> StaleAttemptError:
    return StaleAttemptError(f"attempt {attempt_id} has ended, or its lease has expired")


class MongoStore:
    def __init__(self, url: str) -> None:
        self._db = Database(url)

    async def open(self) -> None:
        await self._db.open()

    async def close(self) -> None:
        await self._db.close()

    @map_errors
    async def enqueue(self, rollouts: Sequence[Rollout]) -> None:
        if not rollouts:
            return
        placed = list(zip(rollouts, await self._db.reserve(len(rollouts)), strict=True))
        for run, position in {rollout.run: position for rollout, position in placed}.items():
            await self._db.runs.update_one({"_id": run}, {"$max": {"position": position}}, True)
        await self._db.rollouts.bulk_write(
            [
                UpdateOne({"_id": r.id}, {"$setOnInsert": documents.queued(r, n)}, True)
                for r, n in placed
            ]
        )

    @map_errors
    async def claim(self, run: str, runner: str, limit: int, lease: float) -> list[Claim]:
        rollouts, waiting = self._db.rollouts, {"run": run, "status": "queued"}
        while found := await rollouts.find(
            waiting, ["_id"], limit=limit, sort=["position"]
        ).to_list():
            keys = {secrets.token_hex(16): f"agl-{secrets.token_hex(24)}" for _ in found}
            attempt = {
                "runner": runner,
                "status": "running",
                "lease_ends": await self._db.now() + lease,
            }
            await rollouts.bulk_write(
                [
                    UpdateOne(
                        {"_id": document["_id"], "status": "queued"},
                        {
                            "$set": {"status": "running", "attempt_id": id, "key_hash": _hash(key)},
                            "$push": {"attempts": attempt | {"id": id, "spans": []}},
                        },
                    )
                    for document, (id, key) in zip(found, keys.items(), strict=True)
                ]
            )
            ours = {"_id": {"$in": [each["_id"] for each in found]}, "attempt_id": {"$in": [*keys]}}
            if won := await rollouts.find(ours, _WITHOUT_SPANS).to_list():
                won.sort(key=lambda document: document["position"])
                return [documents.to_claim(each, keys[each["attempt_id"]]) for each in won]
        return []

    @map_errors
    async def renew(self, attempt_ids: Sequence[str], lease: float) -> list[str]:
        ids = {"$in": list(attempt_ids)}
        live, ends = await self._live(ids), await self._db.now() + lease
        # By the clock of the write itself. A late one would revive an attempt whose calls were
        # refused meanwhile, and the policy would be blamed for that.
        now = {"$divide": [{"$toLong": "$$NOW"}, 1000]}
        live["$expr"] = {"$gt": [{"$arrayElemAt": ["$attempts.lease_ends", -1]}, now]}
        await self._db.rollouts.update_many(live, {"$set": {"attempts.$.lease_ends": ends}})
        renewed = {"attempts": {"$elemMatch": {"id": ids, "status": "running", "lease_ends": ends}}}
        held = await self._db.rollouts.distinct("attempt_id", renewed)
        return [id for id in attempt_ids if id in held]

    @map_errors
    async def expire(self, run: str) -> list[str]:
        overdue = {"status": "running", "lease_ends": {"$lte": await self._db.now()}}
        ended, query = [], {"run": run, "status": "running", "attempts": {"$elemMatch": overdue}}
        for document in await self._db.rollouts.find(query, _WITHOUT_SPANS).to_list():
            error = f"runner {document['attempts'][-1]['runner']} stopped renewing its lease"
            lost = Outcome(reason="runner_lost", error=error, retry=True)
            ended.append(await self._end(document, query, "expired", lost))
        return [id for id in ended if id]

    @map_errors
    async def authorize(self, key: str) -> Claim | None:
        query = {"key_hash": _hash(key), "status": "running"}
        document = await self._db.rollouts.find_one(query, _WITHOUT_SPANS)
        live = document and document["attempts"][-1]["lease_ends"] > await self._db.now()
        return documents.to_claim(document, key) if document and live else None

    @map_errors
    async def add_spans(self, attempt_id: str, spans: Sequence[Span]) -> None:
        # A span counts once its attempt lists it, and only that step needs the fence.
        if spans:
            await self._db.spans.bulk_write(
                [
                    UpdateOne(
                        {"attempt_id": attempt_id, "id": span.id},
                        {"$setOnInsert": {"kind": span.kind, "body": documents.span_body(span)}},
                        upsert=True,
                    )
                    for span in spans
                ]
            )
        listing = {"$addToSet": {"attempts.$.spans": {"$each": [span.id for span in spans]}}}
        if not (
            await self._db.rollouts.update_one(await self._live(attempt_id), listing)
        ).matched_count:
            raise _stale(attempt_id)

    @map_errors
    async def finish(self, attempt_id: str, outcome: Outcome) -> str | None:
        status, live = "failed" if outcome.reason else "succeeded", await self._live(attempt_id)
        document = await self._db.rollouts.find_one(live, _WITHOUT_SPANS)
        if document and (ended := await self._end(document, live, status, outcome)):
            return ended
        same = {
            "id": attempt_id,
            "status": status,
            "reward": outcome.reward,
            "reason": outcome.reason,
        }
        if not await self._db.rollouts.find_one({"attempts": {"$elemMatch": same}}, ["_id"]):
            raise _stale(attempt_id)
        return None

    @map_errors
    async def account(self, verdicts: Mapping[str, str | None]) -> None:
        for why in set(verdicts.values()):
            ids = [id for id, verdict in verdicts.items() if verdict == why]
            marks = {"trained": why is None, "dropped": why}
            await self._db.rollouts.update_many({"_id": {"$in": ids}}, {"$set": marks})

    @map_errors
    async def annotate(self, notes: Mapping[str, Mapping[str, Any]]) -> None:
        if updates := [
            UpdateOne({"_id": id}, {"$set": documents.note_fields(new)})
            for id, new in notes.items()
            if new
        ]:
            await self._db.rollouts.bulk_write(updates)

    @map_errors
    async def put_earnings(self, earnings: Mapping[str, Earnings]) -> None:
        if updates := [
            UpdateOne(
                {"_id": id}, {"$set": {"earnings": documents.pack(earned), "reason": earned.reason}}
            )
            for id, earned in earnings.items()
        ]:
            await self._db.rollouts.bulk_write(updates)

    @map_errors
    async def rewind(self, run: str, step: int | None) -> None:
        dropped = {"dropped": "interrupted"}
        await self._db.rollouts.update_many(
            {"run": run, "status": _UNFINISHED},
            {"$set": dropped | {"status": "cancelled", "attempts.$[live].status": "cancelled"}},
            array_filters=[{"live.status": "running"}],
        )
        if step is not None:
            later = {"run": run, "step": {"$gt": step}}
            disowned = {"$set": dropped | {"trained": False}}
            await self._db.rollouts.update_many(later | {"mode": {"$ne": "eval"}}, disowned)
            await self._db.metrics.delete_many(later)

    @map_errors
    async def unfinished(self, run: str) -> int:
        return await self._db.rollouts.count_documents({"run": run, "status": _UNFINISHED})

    @map_errors
    async def rollouts(self, ids: Sequence[str]) -> list[Rollout]:
        cursor = self._db.rollouts.find({"_id": {"$in": list(ids)}}, {"attempts": False})
        found = {document["_id"]: documents.to_rollout(document) async for document in cursor}
        if missing := set(ids) - found.keys():
            raise KeyError(f"no rollout {min(missing)}")
        return [found[id] for id in ids]

    @map_errors
    async def scan(
        self,
        run: str,
        where: Filter | None = None,
        *,
        after: str | None = None,
        limit: int = 500,
        backwards: bool = False,
    ) -> list[Rollout]:
        query: Document = {k: v for k, v in vars(where or Filter()).items() if v is not None}
        if text := query.pop("text", None):
            query["text"] = {"$regex": re.escape(json.dumps(text)[1:-1].lower())}
        if after:
            if not (last := await self._db.rollouts.find_one({"_id": after}, ["position"])):
                return []
            query["position"] = {"$lt" if backwards else "$gt": last["position"]}
        order = [("position", -1 if backwards else 1)]
        cursor = self._db.rollouts.find(
            query | {"run": run}, {"attempts": False}, limit=limit, sort=order
        )
        return [documents.to_rollout(document) async for document in cursor]

    @map_errors
    async def attempts(self, rollout_id: str) -> list[Attempt]:
        document = await self._db.rollouts.find_one({"_id": rollout_id}, _WITHOUT_SPANS)
        return documents.to_attempts(document) if document else []

    @map_errors
    async def spans(self, attempt_id: str, kind: str | None = None) -> list[Span]:
        holder = await self._db.rollouts.find_one({"attempts.id": attempt_id}, ["attempts.$"])
        query = {"attempt_id": attempt_id} | ({} if kind is None else {"kind": kind})
        found = {each["id"]: each["body"] async for each in self._db.spans.find(query)}
        listed = holder["attempts"][0]["spans"] if holder else []
        return [Span(**documents.unpack(found[id])) for id in listed if id in found]

    @map_errors
    async def count(self, run: str, by: Literal["status", "reason", "dropped"]) -> dict[str, int]:
        groups = await self._db.rollouts.aggregate(
            [{"$match": {"run": run}}, {"$sortByCount": f"${by}"}]
        )
        return {group["_id"]: group["count"] async for group in groups if group["_id"] is not None}

    @map_errors
    async def runs(self, limit: int) -> list[str]:
        return [
            run["_id"] async for run in self._db.runs.find(limit=limit, sort=[("position", -1)])
        ]

    @map_errors
    async def put_resource(self, run: str, resource: Resource) -> None:
        key = {"run": run, "name": resource.name, "version": resource.version}
        await self._db.resources.update_one(key, {"$set": {"body": documents.pack(resource)}}, True)

    @map_errors
    async def resource(self, run: str, name: str, version: int) -> Resource:
        if found := await self._db.resources.find_one(
            {"run": run, "name": name, "version": version}
        ):
            return Resource(**documents.unpack(found["body"]))
        raise KeyError(f"no version {version} of resource {name!r}")

    @map_errors
    async def put_image(self, digest: str, data: bytes) -> None:
        await self._db.images.update_one({"_id": digest}, {"$setOnInsert": {"data": data}}, True)

    @map_errors
    async def image(self, digest: str) -> bytes:
        if found := await self._db.images.find_one({"_id": digest}):
            return found["data"]
        raise KeyError(f"no image {digest}")

    @map_errors
    async def put_metrics(self, run: str, step: int, values: Mapping[str, float]) -> None:
        updates = [
            UpdateOne(
                {"run": run, "step": step, "name": name}, {"$set": {"value": float(value)}}, True
            )
            for name, value in values.items()
        ]
        if updates:
            await self._db.metrics.bulk_write(updates)

    @map_errors
    async def metrics(self, run: str) -> dict[int, dict[str, float]]:
        steps: dict[int, dict[str, float]] = {}
        async for document in self._db.metrics.find({"run": run}, sort=["step"]):
            steps.setdefault(document["step"], {})[document["name"]] = document["value"]
        return steps

    async def _live(self, attempt_id: Any) -> Document:
        live = {"id": attempt_id, "status": "running", "lease_ends": {"$gt": await self._db.now()}}
        return {"attempts": {"$elemMatch": live}}

    async def _end(
        self, document: Document, still: Document, status: str, outcome: Outcome
    ) -> str | None:
        """Ends the document's attempt if `still` holds. Returns its id if that ends the rollout."""
        fields = documents.ending(document, status, outcome)
        same = {"_id": document["_id"], "attempt_id": document["attempt_id"]}
        result = await self._db.rollouts.update_one(still | same, {"$set": fields})
        return document["_id"] if result.matched_count and fields["status"] != "queued" else None
