"""Opens a store by its URL, keeps its password out of sight, and waits out its outages."""

import asyncio
import contextlib
import logging
import os
import re
import time
from typing import Any, cast
from urllib.parse import SplitResult, quote, urlsplit

from agl._contracts.errors import AGLError, StoreUnavailableError, UsageError
from agl._contracts.registry import load_plugin
from agl._contracts.retries import retrying
from agl._contracts.store import Store

logger = logging.getLogger("agl")

TOKEN_VARIABLE = "AGL_TOKEN"
PASSWORD_VARIABLE = "AGL_STORE_PASSWORD"
HELPER_KEY_VARIABLE = "AGL_HELPER_KEY"
SECRET_VARIABLES = (TOKEN_VARIABLE, PASSWORD_VARIABLE, HELPER_KEY_VARIABLE)
SECRET_VARIABLES += ("AGL_ENDPOINT_KEY", "TINKER_API_KEY")
MAX_OUTAGE_SECONDS = 600.0
_RETRY_PAUSES = (0.05, 0.25, None)

# Greedy, since people forget to escape an @ in a password.
_CREDENTIALS = re.compile(r"^(?P<scheme>[\w+]+://)(?P<user>[^:/@]*)(?P<password>:[^/]*)?@")


def is_server(url: str | None) -> bool:
    return bool(url and url.startswith(("http://", "https://")))


def http_url(text: str) -> SplitResult | None:
    """Its parts, or None if it is not an http or https URL."""
    with contextlib.suppress(ValueError):
        if (url := urlsplit(text)).scheme in ("http", "https") and url.hostname and url.port != 0:
            return url


def without_password(url: str) -> str:
    url = _CREDENTIALS.sub(lambda m: m["scheme"] + (m["user"] and f"{m['user']}@"), url)
    url, found = re.subn(r"(?<=[?&])password=[^&]*&?", "", url)
    return url.rstrip("?&") if found else url


def with_password(url: str) -> str:
    """Fill in the secret from the environment, if the URL has none."""
    secret = quote(os.environ.get(TOKEN_VARIABLE if is_server(url) else PASSWORD_VARIABLE, ""), "")
    found = _CREDENTIALS.match(url)
    if not secret or (found and found["password"]):
        return url
    if found:
        return f"{found['scheme']}{found['user']}:{secret}@{url[found.end() :]}"
    return url.replace("://", f"://:{secret}@", 1) if is_server(url) else url


def make_store(url: str) -> Store:
    scheme, separator, _ = url.partition("://")
    if not separator:
        raise UsageError("the store must be a URL, such as sqlite:///runs/store.db")
    return load_plugin("store", scheme)(with_password(url))


async def open_store(url: str, *, wait: float = 0.0) -> Store:
    """Raises UsageError if the store does not answer within `wait` seconds."""
    store = make_store(url)
    try:
        await _retry_outage(store.open, wait)
    except StoreUnavailableError as error:
        raise UsageError(f"{error}; check the address, and that it is running") from None
    return store


def with_retries(store: Store) -> Store:
    """Wraps the store to repeat its calls while it is down. Its writes are idempotent."""
    return cast(Store, _RetryingStore(store))


class _RetryingStore:
    def __init__(self, store: Store) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._store, name)

        async def call(*args: Any, **kwargs: Any) -> Any:
            # A database that is dying or recovering may give errors that its store does not know.
            for pause in _RETRY_PAUSES:
                try:
                    return await _retry_outage(lambda: method(*args, **kwargs), MAX_OUTAGE_SECONDS)
                except AGLError as error:
                    if type(error) is not AGLError or pause is None:
                        raise
                    logger.debug("Trying %s again, after: %s", name, error)
                    await asyncio.sleep(pause)

        return call


_last_warning = -float("inf")


async def _retry_outage(call: Any, seconds: float) -> Any:
    async def once() -> Any:
        global _last_warning
        try:
            return await call()
        except StoreUnavailableError as error:
            if seconds and time.monotonic() > _last_warning + 30:  # many calls wait at once
                _last_warning = time.monotonic()
                logger.warning("Waiting, since %s", error)
            raise

    try:  # the first try skips tenacity's overhead
        return await once()
    except StoreUnavailableError:
        return await retrying(StoreUnavailableError, seconds=seconds, pauses=(0.05, 1))(once)
