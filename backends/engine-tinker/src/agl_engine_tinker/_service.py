"""A session on a Tinker server, whose calls end with a result or with a named error."""

import asyncio
import os
import time
from collections.abc import Awaitable
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import aiohttp
import tinker

from agl import AGLError, UsageError
from agl.plugin import EngineError, retrying

Result = TypeVar("Result")

KEY_VARIABLE = "TINKER_API_KEY"
HOSTED = "https://tinker.thinkingmachines.dev/services/tinker-prod"
_NETWORK_ERRORS = (aiohttp.ClientError, TimeoutError)
_PROBE_SECONDS = 5.0


class Service:
    """Building one checks the address, and sends nothing."""

    client: tinker.ServiceClient

    def __init__(self, endpoint: str | None, outage_seconds: float) -> None:
        self.url = _checked(endpoint or os.environ.get("TINKER_BASE_URL") or HOSTED)
        self.name = f"Tinker at {self.url}"
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        self._outage_seconds = outage_seconds
        self._probing = asyncio.Lock()
        self._answered_at = self._silent_at = 0.0

    async def open(self, model: str) -> int | None:
        """Returns the model's context length, if the server states it."""
        if not self._key.startswith(("tml-", "eyJ")) or not self._key.isprintable():
            problem = "is not a Tinker key" if self._key else "is not set"
            raise UsageError(
                f"{KEY_VARIABLE} {problem}: set it to your key, which starts with tml-. A server "
                "that checks no keys takes tml-local"
            )
        await self._expect_answer(min(self._outage_seconds, 3.0))
        os.environ.setdefault("TINKER_TELEMETRY", "0")
        offered = await self.result("open a session", asyncio.to_thread(self._connect))
        models = {each.model_name or "": each for each in offered.supported_models}
        if model not in models:
            raise UsageError(
                f"{self.name} has no model {model!r}, and takes no uploads: set --model to one "
                f"of {', '.join(sorted(models))}"
            )
        return getattr(models[model], "max_context_length", None)

    def close(self) -> None:
        if holder := vars(self).pop("_holder", None):
            holder.close()

    async def result(self, action: str, call: Awaitable[Result]) -> Result:
        """Never retries: Tinker's client does, with a sequence number that prevents duplicates."""
        task = asyncio.ensure_future(call)
        pause = min(self._outage_seconds, _PROBE_SECONDS)
        try:
            # The client alone would wait for a dead server for hours.
            while not (await asyncio.wait([task], timeout=pause))[0]:
                await self._expect_answer(self._outage_seconds)
            return task.result()
        except AGLError:
            raise
        except Exception as error:  # the client raises ValueError and RuntimeError too
            raise self._explained(action, error) from None
        finally:
            task.cancel()

    async def download(self, path: str, file: Path) -> None:
        """Writes the archive of the sampler's weights at this tinker:// path."""
        # The client's own parser refuses the shorter paths that SkyRL gives.
        run, _, checkpoint = path.removeprefix("tinker://").partition("/")
        call = self.client.create_rest_client().get_checkpoint_archive_url_async(run, checkpoint)
        archive = await self.result(f"pack {path}", call)
        try:
            await retrying(_NETWORK_ERRORS, retries=3)(_fetch, archive.url, file)
        except _NETWORK_ERRORS as error:  # its text would show the signed address
            cause = getattr(error, "status", type(error).__name__)
            raise EngineError(f"{self.name} did not send {path} ({cause}): run again") from None

    def _connect(self) -> tinker.types.GetServerCapabilitiesResponse:
        self.client = tinker.ServiceClient(base_url=self.url, api_key=self._key)
        self._holder = self.client.holder  # it opens the session, and blocks meanwhile
        return self.client.get_server_capabilities()

    async def _expect_answer(self, seconds: float) -> None:
        asked_at = time.monotonic()
        async with self._probing:  # one probe serves all the calls that wait
            if asked_at - self._answered_at < min(self._outage_seconds, _PROBE_SECONDS):
                return
            if self._silent_at < asked_at:
                try:
                    await retrying(_NETWORK_ERRORS, seconds=seconds, pauses=(0.25, 5))(self._ping)
                    self._answered_at = time.monotonic()
                    return
                except _NETWORK_ERRORS:
                    self._silent_at = time.monotonic()
        raise EngineError(
            f"{self.name} does not answer: check that it is up, or name another with --endpoint. "
            "The same command then resumes from the last checkpoint"
        )

    async def _ping(self) -> None:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(10), trust_env=True) as session,
            session.get(f"{self.url}/api/v1/healthz") as response,
        ):
            if response.status >= 500:  # any other status shows that the server is up
                response.raise_for_status()

    def _explained(self, action: str, error: Exception) -> AGLError:
        status = getattr(error, "status_code", None)
        cause = " ".join(str(error).replace(self._key, "***").split())[:400]
        if status in (401, 403):
            return UsageError(
                f"{self.name} refused the key when asked to {action} ({cause}): check "
                f"{KEY_VARIABLE}"
            )
        return EngineError(f"{self.name} failed to {action} ({type(error).__name__}: {cause})")


def _checked(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        valid = valid and not (parts.username or parts.password or parts.query)
    except ValueError:
        valid = False
    if not valid:
        raise UsageError(
            "a Tinker server is a URL such as http://localhost:8000, with its key in "
            f"{KEY_VARIABLE}"
        )
    return url.rstrip("/")


async def _fetch(url: str, file: Path) -> None:
    timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=300)
    async with (
        aiohttp.ClientSession(timeout=timeout, trust_env=True, raise_for_status=True) as session,
        session.get(url) as response,
    ):
        with file.open("wb") as out:
            async for chunk in response.content.iter_chunked(2**20):
                out.write(chunk)
