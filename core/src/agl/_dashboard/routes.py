"""The dashboard's files and data, and the routes by which people score rollouts."""

import functools
import importlib.util
import json
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, get_args

from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from agl._bodies import read_json
from agl._dashboard import views
from agl._errors import RequestError
from agl._interfaces import Store
from agl._server.access import guarded
from agl._types import AWAITING_REVIEW, Filter, Mode, RolloutStatus

REVIEWS = "/reviews"
_STATIC = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# Traces are strangers' text. The pages never parse it as HTML, and this holds if one ever does.
_POLICY = "default-src 'self'; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"


class Review(BaseModel):
    rollout: str = Field(pattern=r"^[\w-]{1,100}$")
    score: float = Field(ge=0, le=1, strict=True)


class Dashboard:
    def __init__(self, store: Store, token: str | None, runs: Mapping[str, str] = {}) -> None:
        """`runs` gives the name of each run id to show. With none, all are shown."""
        self._store = store
        self._token = token
        self._runs = runs
        self._files = {path.name: path for path in _STATIC.iterdir()}
        if (plotly := importlib.util.find_spec("plotly")) and plotly.origin:
            self._files["plotly.js"] = Path(plotly.origin).parent / "package_data/plotly.min.js"

    def routes(self) -> list[web.RouteDef]:
        guard = functools.partial(guarded, self._token)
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
        runs = self._runs or {id: id for id in await self._store.runs(100)}
        store, run = self._store, query.get("run") or next(iter(runs), "")
        pages: dict[str, Callable[[], Awaitable[Any]]] = {
            "overview": lambda: views.overview(store, run),
            "rollouts": lambda: views.rollouts(store, run, _filter(query), query.get("after")),
            "rollout": lambda: views.rollout(store, run, query.get("id", "")),
            "group": lambda: views.group(store, run, _filter(query)),
            "compare": lambda: views.comparison(store, run, _number(query, "group")),
            "prompts": lambda: views.prompts(store, run),
            "dropped": lambda: views.dropped(store, run),
            "reviews": lambda: views.reviews(store, run),
        }
        try:
            page = await pages[request.match_info.get("view", "reviews")]()
        except KeyError as error:
            raise RequestError(f"not found: {error.args[0]}", "not_found", 404) from None
        return web.json_response(page | {"run": run, "runs": runs}, dumps=_strict_json)

    async def _score(self, request: web.Request) -> web.Response:
        try:
            review = Review.model_validate_json(await read_json(request))
            (rollout,) = await self._store.rollouts([review.rollout])
        except ValidationError:
            raise RequestError('send {"rollout": its id, "score": a number from 0 to 1}') from None
        except KeyError:
            raise RequestError("there is no such rollout", "not_found", 404) from None
        if rollout.dropped != AWAITING_REVIEW:
            raise RequestError("this rollout does not wait for a score", "not_waiting", 409)
        await self._store.annotate({rollout.id: {"human_score": review.score}})
        return web.json_response(review.model_dump())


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


def _filter(query: Mapping[str, Any]) -> Filter:
    for name, kind in (("mode", Mode), ("status", RolloutStatus)):
        if query.get(name) not in (None, *get_args(kind)):
            raise RequestError(f"{name} is one of {', '.join(get_args(kind))}")
    words = {name: query.get(name) for name in ("mode", "status", "dropped", "text")}
    return Filter(step=_number(query, "step"), group=_number(query, "group"), **words)
