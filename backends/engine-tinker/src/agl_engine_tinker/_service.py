"""A session on a Tinker server, whose calls end with a result or with a named error."""

import asyncio
import os
import tarfile
import time
import warnings
from collections.abc import Awaitable
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar
from urllib.parse import urljoin, urlsplit

import aiohttp
import tinker

from agl import AGLError, UsageError
from agl.plugin import EngineError, retrying
from agl_engine_tinker._adapter import CONFIG, WEIGHTS

Result = TypeVar("Result")
Headers = dict[str, str] | None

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
        self.exports_weights = True
        """False once the server has shown that it lacks `save_weights_external`."""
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
        # The methods that newer clients prefer would block the event loop in older ones.
        warnings.filterwarnings("ignore", r"DEPRECATED: \w+Client\.", FutureWarning)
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

    async def download_files(self, path: str, archive: Path) -> None:
        """Packs the adapter that was exported to this tinker:// path."""
        rest: Any = self.client.create_rest_client()  # only newer clients have the method
        found = await self.result(f"list {path}", rest.get_external_weights_urls(path))
        urls = {PurePosixPath(name).name: url for name, url in found.urls.items()}
        with tarfile.open(archive, "w") as files:
            for name in (CONFIG, WEIGHTS):
                if name not in urls:
                    raise EngineError(f"{self.name} exported no {name} to {path}")
                await self._download(path, urls[name], file := archive.with_name(name))
                await asyncio.to_thread(files.add, file, name)

    async def download_archive(self, path: str, archive: Path) -> None:
        """SkyRL's only way to send the sampler's weights. Newer clients lack this route."""
        run, _, checkpoint = path.removeprefix("tinker://").partition("/")
        url = f"{self.url}/api/v1/training_runs/{run}/checkpoints/{checkpoint}/archive"
        await self._download(path, url, archive, {"X-API-Key": self._key})

    async def _download(self, path: str, url: str, file: Path, key: Headers = None) -> None:
        try:
            await retrying(_NETWORK_ERRORS, retries=3)(_fetch, url, file, key)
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
        if status == 422 and "load_weights" in cause and "model_id" in cause:
            return UsageError(
                f"{self.name} cannot load a checkpoint for this client, as SkyRL 0.5 cannot: "
                "pip install 'tinker<0.28'"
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


async def _fetch(url: str, file: Path, key: Headers) -> None:
    timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=300)
    async with (
        aiohttp.ClientSession(timeout=timeout, trust_env=True, raise_for_status=True) as session,
        session.get(url, headers=key, allow_redirects=not key) as response,
    ):
        if key and response.status >= 300:  # the key must not follow a redirect to another host
            return await _fetch(urljoin(url, response.headers.get("Location")), file, None)
        with file.open("wb") as out:
            async for chunk in response.content.iter_chunked(2**20):
                out.write(chunk)
