"""Gives each package the version in VERSION, and makes it require our others at that version."""

import re
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface

# Our names are not ours on PyPI. It refuses a version with a local label, so nothing there can
# meet a pin that has one.
VERSION = Path(__file__).with_name("VERSION").read_text(encoding="utf-8").strip() + "+local"
_OURS = re.compile(r"agl-[\w-]+(\[[\w,]+\])?")


class Release(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        metadata["version"] = VERSION
        if dependencies := self.config.get("dependencies"):
            metadata["dependencies"] = _pinned(dependencies)
        if extras := self.config.get("optional-dependencies"):
            metadata["optional-dependencies"] = {name: _pinned(extras[name]) for name in extras}


def _pinned(requirements: list[str]) -> list[str]:
    return [f"{each}=={VERSION}" if _OURS.fullmatch(each) else each for each in requirements]
