"""The dashboard's files and data, and the routes by which people score rollouts."""

import asyncio
import contextlib
import dataclasses
import json
import math
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, get_args

from aiohttp import web
from pydantic import BaseModel, Field

from agl.plugin import Filter, RequestError, Rollout, Store, StoredRun
from agl.serving import HTTPService, Mode, RolloutStatus
from agl_dashboard import _views
from agl_dashboard._listing import AWAITING_REVIEW, Order, Search
from agl_dashboard._runs import Runs

REVIEWS = "/reviews"
_STATIC = Path(__file__).with_name("_static")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# Traces are untrusted text. The pages never parse them as HTML, and this is a second defence.
_POLICY = (
    "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; "
    "frame-ancestors 'none'"
)


class Review(BaseModel):
    rollout: str = Field(pattern=r"^[\w-]{1,100}$")
    score: float = Field(ge=0, le=1, strict=True)
    replaces: float | None = None
    """The score that the reviewer saw, or null. If the stored score differs, the reply is 409."""


class Dashboard:
    def __init__(self, runs: Runs, service: HTTPService) -> None:
        self._runs = runs
        self._service = service
        self._files = {path.name: path for path in _STATIC.iterdir()}
        self._scoring = asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        guard = self._service.guarded
        return [
            web.get("/", _to_dashboard),
            web.get("/ui", _to_dashboard),
            web.get("/ui/api/{view}", guard(self._view)),
            web.get("/ui/{name:[^/]*}", self._file),
            web.get(REVIEWS, guard(self._view)),
            web.post(REVIEWS, guard(self._score)),
        ]

    async def _file(self, request: web.Request) -> web.StreamResponse:
        if not (path := self._files.get(request.match_info["name"] or "index.html")):
            raise RequestError("the dashboard has no such file", "not_found", 404)
        headers = {"Content-Type": f"{_TYPES[path.suffix]}; charset=utf-8"}
        headers |= {"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"}
        return web.FileResponse(path, headers=headers)

    async def _view(self, request: web.Request) -> web.Response:
        query = {key: value for key, value in request.query.items() if value}
        if any("\0" in value for value in query.values()):
            raise RequestError("a query cannot hold a NUL")
        listed, view = await self._runs.listed(), request.match_info.get("view", "reviews")
        key = query.get("run") or next(iter(listed), "")
        pages: dict[str, Callable[[], Awaitable[Any]]] = {
            "overview": lambda: _views.overview(run),
            "runs": lambda: _views.overlay(listed, query.get("with", "").split()),
            "rollouts": lambda: _views.rollouts(run, _search(query), _number(query, "page") or 0),
            "rollout": lambda: _views.rollout(run, query.get("id", "")),
            "group": lambda: _views.group(run, _group(query)),
            "compare": lambda: _views.comparison(
                run, _number(query, "group"), _number(query, "evaluation")
            ),
            "prompts": lambda: _views.prompts(run),
            "dropped": lambda: _views.dropped(run),
            "image": lambda: _views.image(run, query.get("reference", "")),
            "reviews": lambda: _views.reviews(run),
        }
        try:
            run = await self._runs.open(key)
            page = await pages[view]()
        except KeyError as error:
            raise RequestError(f"not found: {error.args[0]}", "not_found", 404) from None
        names = {each: shown.name or each for each, shown in listed.items()}
        return web.json_response(page | {"run": key, "runs": names}, dumps=_strict_json)

    async def _score(self, request: web.Request) -> web.Response:
        try:
            body = await HTTPService.read_json(request)
            review = Review.model_validate(json.loads(body.decode()))
        except ValueError:
            raise RequestError('send {"rollout": its id, "score": a number from 0 to 1}') from None
        async with self._scoring:
            store, rollout = await self._find(review.rollout)
            if rollout.dropped != AWAITING_REVIEW:
                raise RequestError("this rollout does not wait for a score", "not_waiting", 409)
            earned = (await StoredRun(store, rollout.run).trajectory(rollout)).rollout.earnings
            given = earned.human_scores[-1] if earned.human_scores else None
            if "replaces" in review.model_fields_set and given not in (
                review.replaces,
                review.score,
            ):
                message = f"someone else has just scored it {given}: score it again to replace that"
                raise RequestError(message, "already_scored", 409)
            if given != review.score:
                scored = dataclasses.replace(
                    earned, human_scores=[*earned.human_scores, review.score]
                )
                await store.put_earnings({rollout.id: scored})
        return web.json_response(review.model_dump() | {"replaces": given})

    async def _find(self, rollout_id: str) -> tuple[Store, Rollout]:
        for store in self._runs.stores():
            with contextlib.suppress(KeyError):
                return store, (await store.rollouts([rollout_id]))[0]
        raise RequestError("there is no such rollout", "not_found", 404)


async def _to_dashboard(request: web.Request) -> web.Response:
    return web.Response(status=302, headers={"Location": "/ui/"})


def _strict_json(value: Any) -> str:
    """A browser reads no NaN."""
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))


def _number(query: Mapping[str, str], name: str) -> int | None:
    if name in query and not (query[name].isdecimal() and len(query[name]) < 10):
        raise RequestError(f"{name} must be a whole number")
    return int(query[name]) if name in query else None


def _reward(query: Mapping[str, str], name: str) -> float | None:
    with contextlib.suppress(ValueError):
        if name not in query or math.isfinite(float(query[name])):
            return float(query[name]) if name in query else None
    raise RequestError(f"{name} must be a number")


def _choice(query: Mapping[str, Any], name: str, kind: Any) -> Any:
    if query.get(name) not in (None, *get_args(kind)):
        raise RequestError(f"{name} is one of {', '.join(get_args(kind))}")
    return query.get(name)


def _group(query: Mapping[str, str]) -> Filter:
    return Filter(_choice(query, "mode", Mode), _number(query, "step"), _number(query, "group"))


def _search(query: Mapping[str, str]) -> Search:
    return Search(
        mode=_choice(query, "mode", Mode),
        step=_number(query, "step"),
        status=_choice(query, "status", RolloutStatus),
        dropped=query.get("dropped"),
        text=query.get("text", ""),
        least=_reward(query, "least"),
        most=_reward(query, "most"),
        order=_choice(query, "order", Order) or "newest",
    )
