"""Several LoRA adapters on one model, each for the agents whose name its pattern matches."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from agl import UsageError

FORMAT = 1
_FILE = "policies.json"


@dataclass(frozen=True)
class Policies:
    patterns: list[str]
    """With none, the one policy is called "", and answers every agent."""

    @classmethod
    def saved_in(cls, folder: Path) -> "Policies":
        if not (folder / _FILE).is_file():
            return cls([])
        saved = json.loads((folder / _FILE).read_text(encoding="utf-8"))
        if saved["format"] != FORMAT:
            raise UsageError(f"{folder} has format {saved['format']}: upgrade AGL")
        return cls(list(saved["folders"]))

    @property
    def adapters(self) -> dict[str, str]:
        """For each policy, the name of its adapter and of that adapter's folder."""
        return {pattern: f"policy-{n}" for n, pattern in enumerate(self.patterns, 1)}

    def of(self, agent: str | None) -> str | None:
        if not self.patterns:
            return ""
        if agent in self.patterns:  # `agl host` names a policy by its pattern
            return agent
        return next((p for p in self.patterns if agent and re.search(p, agent)), None)

    def save(self, folder: Path) -> None:
        if self.patterns:
            text = json.dumps({"format": FORMAT, "folders": self.adapters}, indent=2)
            (folder / _FILE).write_text(text, encoding="utf-8")
