"""Decides whether a client calls the policy or another model. If unsure, it stops the run."""

import contextlib
import json
import os
import secrets
import time
import urllib.request
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

from agl._contracts.errors import UsageError
from agl._contracts.trajectories import Span
from agl._tracing import spans
from agl._tracing.base_urls import origin_of

in_trainer: ContextVar[bool] = ContextVar("agl_in_trainer", default=False)
"""True in the trainer, whose engines and reward rules may share a process with rollouts."""
_POLICY_MODELS = "AGL_POLICY_MODELS"  # a variable, so that the agent's own processes inherit it


@dataclass(frozen=True)
class SDK:
    module: str
    client: str
    default_url: str
    variable: str
    routes: tuple[str, ...]
    """The paths that go to the gateway. Others, such as embeddings, go to the provider."""


@contextlib.contextmanager
def policy_models_set(models: Sequence[str] | None) -> Iterator[None]:
    """Applies the setting `policy_models` inside the block."""
    if models is not None:
        os.environ[_POLICY_MODELS] = json.dumps(list(models))
    try:
        yield
    finally:
        if models is not None:
            os.environ.pop(_POLICY_MODELS, None)


def is_policy_client(sdk: SDK, client: Any, model: str | None, trace: spans.Trace) -> bool:
    if (answer := _has_default_url(sdk, client)) is None and (answer := is_named(model)) is None:
        _stop(
            [trace],
            f"a client that asks for {model!r} has the URL in {sdk.variable}, and AGL cannot tell "
            f"whether it is the policy's or a judge's. If the policy's, set policy_models={model}. "
            "If a judge's, list only the policy's models there, or none as policy_models=[]. If "
            f"both ask for one model, unset {sdk.variable}, and give its URL to the judge alone",
        )
    return answer


def check_outside_rollouts(sdk: SDK, client: Any, model: str | None) -> None:
    """Stops the run if the call may be a rollout's: another model would earn its reward."""
    traces = (ref() for ref in spans.traces.valuerefs())  # a copy: other threads add to them
    running = [each for each in traces if each and each.pid == os.getpid() and not each.closed]
    if not running or in_trainer.get():
        return
    if False in (is_named(model), _has_default_url(sdk, client)):
        return
    _stop(
        running,
        f"a call for {model!r} came from a thread that belongs to no rollout. If it is made for "
        "one, hand that thread `llm` with each job. If not, give its client a base_url, or list "
        "only the policy's models in policy_models",
    )


def is_named(model: str | None) -> bool | None:
    named = os.environ.get(_POLICY_MODELS)
    return None if named is None else model in json.loads(named)


def _has_default_url(sdk: SDK, client: Any) -> bool | None:
    """None if the URL may be its own, or may have come from the environment."""
    origin, base_url = origin_of(client.base_url), str(client.base_url).rstrip("/")
    # Current SDKs record whether the URL is their default. The releases of `openai` that MetaGPT
    # and CrewAI require do not: there, an unknown origin and the provider's address mean default.
    was_default = getattr(client, "_base_url_was_default", None)
    if hasattr(client, "_unchosen_base_url"):
        was_default = client._unchosen_base_url == client.base_url
    if origin == "default" or was_default:
        return True
    if base_url != os.environ.get(sdk.variable, "").rstrip("/"):
        return was_default is None and origin == "unknown" and base_url == sdk.default_url
    if origin != "chosen":
        return None
    spans.warnings.add(
        f"A client's base URL equals {sdk.variable}, but was given by name, so its calls are left "
        "alone. If they are the policy's, give it no base URL."
    )
    return False


def _stop(traces: Iterable[spans.Trace], message: str) -> NoReturn:
    """The span stops the run, even if the agent catches the error."""
    for trace in traces:
        id, now = secrets.token_hex(8), time.time()
        if trace.pid == os.getpid():
            trace.add(Span(id, trace.attempt_id, "fatal", "fatal", now, now, error=message))
        else:
            _report_from_child(trace, id, message)
    raise UsageError(message)


def _report_from_child(trace: spans.Trace, id: str, message: str) -> None:
    """A process that the agent started has only a copy of the trace, so it goes over OTLP."""
    span = {"spanId": id, "name": "agl.fatal", "status": {"code": 2, "message": message}}
    request = urllib.request.Request(
        f"{trace.llm.base_url}/traces",
        json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}).encode(),
        {"Authorization": f"Bearer {trace.llm.api_key}", "Content-Type": "application/json"},
    )
    with contextlib.suppress(OSError):  # the attempt has ended
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
