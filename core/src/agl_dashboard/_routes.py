"""The dashboard's files and data, and the routes by which people score rollouts."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from aiohttp import web

from agl.plugin import RequestError, RunState
from agl.serving import HTTPService
from agl_dashboard import _views
from agl_dashboard._prompts import prompts
from agl_dashboard._queries import Query, number, search
from agl_dashboard._reviews import Review, reviews, take_score
from agl_dashboard._runs import Runs, ShownRun

REVIEWS = "/reviews"
_STATIC = Path(__file__).with_name("_static")
_STATE_FIELDS = ("state", "since", "error", "is_training", "is_hosted")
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
        try:
            key = query.get("run") or await self._usual_run(listed, query.get("id"))
            run = await self._runs.open(key)
            now = await run.state()
            shown = await _view(view, query, run, now, listed)
        except KeyError as error:
            raise RequestError(f"not found: {error.args[0]}", "not_found", 404) from None
        names = {each: own.name or each for each, own in (listed | {key: run}).items() if each}
        state = {name: getattr(now, name) for name in _STATE_FIELDS} if key else None
        header = {"run": key, "runs": names, "has_older": self._runs.has_older, "now": state}
        return web.json_response(shown | header, dumps=_strict_json)

    async def _usual_run(self, listed: Mapping[str, ShownRun], rollout: str | None) -> str:
        """The key of the run that holds this rollout, or with none that of the first run."""
        if not rollout:
            return next(iter(listed), "")
        run, _ = await self._runs.rollout(rollout)
        return next((key for key, each in listed.items() if each is run), run.id)

    async def _score(self, request: web.Request) -> web.Response:
        try:
            body = await HTTPService.read_json(request)
            review = Review.model_validate(json.loads(body.decode()))
        except ValueError:
            raise RequestError('send {"rollout": its id, "score": a number from 0 to 1}') from None
        async with self._scoring:
            try:
                run, rollout = await self._runs.rollout(review.rollout)
            except KeyError:
                raise RequestError("there is no such rollout", "not_found", 404) from None
            replaced = await take_score(run, rollout, review)
        return web.json_response(review.model_dump() | {"replaces": replaced})


async def _view(
    name: str, query: Query, run: ShownRun, now: RunState, listed: Mapping[str, ShownRun]
) -> dict[str, Any]:
    """Raises KeyError."""
    page = number(query, "page") or 0
    views: dict[str, Callable[[], Awaitable[dict[str, Any]]]] = {
        "overview": lambda: _views.overview(run),
        "runs": lambda: _views.overlay(listed, query.get("with", "").split()),
        "rollouts": lambda: _views.rollouts(run, now, search(query), page),
        "rollout": lambda: _views.rollout(run, now, query.get("id", "")),
        "group": lambda: _views.group(run, now, search(query), page),
        "tasks": lambda: _views.tasks(
            run, now, query.get("of"), query.get("kind"), number(query, "task"), page
        ),
        "prompts": lambda: prompts(run),
        "dropped": lambda: _views.dropped(run, now),
        "image": lambda: _views.image(run, query.get("reference", "")),
        "reviews": lambda: reviews(run, now, query.get("keep", "").split()),
    }
    return {} if name == "header" else await views[name]()


async def _to_dashboard(request: web.Request) -> web.Response:
    return web.Response(status=302, headers={"Location": "/ui/"})


def _strict_json(value: Any) -> str:
    """A browser reads no NaN."""
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))
