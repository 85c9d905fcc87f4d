"""What `agl train` was given. A run folder remembers it, so that `--run DIR` alone resumes."""

import contextlib
import dataclasses
import json
import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from agl._contracts.errors import UsageError
from agl._contracts.masking import HIDDEN, masked_settings
from agl._storage.opening import without_password
from agl._storage.run_folder import RunFolder
from agl._training.inheritance import migrated

logger = logging.getLogger("agl")

_URL_KEYS = ("endpoint", "store", "server")
_AGENT_KEYS = {"command", "env"}


@dataclass(frozen=True)
class Invocation:
    agent: str | None = None
    train: str | None = None
    val: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    def merged_with_saved(self) -> "Invocation":
        """Fills in missing arguments from those that the run folder saved.

        If it names no agent, this changes to the folder where that run was started.
        """
        run = Path(str(self.settings.get("run") or ""))
        folder, names_agent = RunFolder(run), self.agent or self.settings.keys() & _AGENT_KEYS
        stored = dict(folder.record.get("invocation", {}) if run.name else {})
        # A run that saved nothing may be started again in another way.
        if not stored or (names_agent and not folder.checkpoints.steps()):
            return self
        home = (run.resolve() / stored.pop("folder")).resolve()
        earlier, given = Invocation(**stored), self
        if names_agent:
            dropped = {*_AGENT_KEYS, "reward", "env_args"}
            if self.settings.get("env", "") == earlier.settings.get("env"):
                dropped = set()  # the same environment keeps its arguments
            kept = {k: v for k, v in earlier.settings.items() if k.partition(".")[0] not in dropped}
            train, val = (
                each and os.path.relpath(home / each) for each in (earlier.train, earlier.val)
            )
            earlier = Invocation(None, train, val, kept)
        elif home != Path.cwd() and home.is_dir():
            train, val = (each and os.path.abspath(each) for each in (self.train, self.val))
            given = Invocation(None, train, val, self.settings | {"run": str(run.resolve())})
            os.chdir(home)
        if given.settings.keys() & {"store", "server"}:
            for key in ("store", "server"):
                earlier.settings.pop(key, None)
        remembered = {
            key: usable
            for key, value in migrated(earlier.settings, given.settings).items()
            if key not in given.settings and ((usable := _usable(key, value)) or usable == value)
        }
        return Invocation(
            given.agent or earlier.agent,
            given.train or earlier.train,
            given.val or earlier.val,
            remembered | given.settings,
        )

    def to_store(self, run: Path) -> dict[str, Any]:
        """Its folder is relative to the run's, so that the two can move together."""
        settings = {key: value for key, value in self.settings.items() if key != "run"}
        settings = masked_settings(_without_keys_in_urls(settings))
        fields = dataclasses.asdict(dataclasses.replace(self, settings=settings))
        return json.loads(json.dumps(fields, default=str)) | {
            "folder": os.path.relpath(Path.cwd(), run.resolve())
        }


def _without_keys_in_urls(value: Any, key: str = "") -> Any:
    """Strips credentials from URLs. A resumed run reads them from environment variables."""
    if isinstance(value, dict):
        return {name: _without_keys_in_urls(each, str(name)) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_keys_in_urls, value))
    if isinstance(value, str) and key.endswith(_URL_KEYS):
        return without_password(value.partition("?")[0] if key.endswith("endpoint") else value)
    if isinstance(value, str) and key != "command" and (key == "rewards" or value[:1] in "{["):
        with contextlib.suppress(yaml.YAMLError):  # YAML, from --set
            parsed = _without_keys_in_urls(yaml.safe_load(value))
            return parsed if key == "rewards" or masked_settings(parsed, key) != parsed else value
    return value


def _usable(name: str, value: Any) -> Any:
    """A remembered setting. An entry that was a secret is left out, and comes back as None."""
    if HIDDEN not in str(value):
        return value
    if value == HIDDEN and "." in name:
        logger.warning(
            "%s is a secret, and was not remembered: if it is needed, set it again.", name
        )
        return None
    if not isinstance(value, dict):
        raise UsageError(f"{name} held a secret, which a run does not remember: give it again")
    entries = {key: _usable(f"{name}.{key}", each) for key, each in value.items()}
    return {key: each for key, each in entries.items() if each is not None or value[key] is None}
