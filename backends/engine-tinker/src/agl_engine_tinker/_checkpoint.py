"""The file that names a checkpoint on the server."""

import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from agl import UsageError

FORMAT = 1
FILE = "tinker.json"
UNNAMED = "unnamed"


class Checkpoint(BaseModel):
    format: int = FORMAT
    base_model: str
    state: str
    """The tinker:// path of the weights and the optimizer's state."""
    policy_version: int
    revision: str | None = None
    """The commit of the base model's tokenizer."""
    server: str | None = None
    """Its URL. None in older checkpoints, and UNNAMED in an export from a private server."""

    @classmethod
    def saved_in(cls, folder: Path) -> Self | None:
        if not (path := folder / FILE).is_file():
            return None
        try:
            fields = json.loads(path.read_bytes())
            if fields["format"] != FORMAT:
                raise UsageError(f"{path} has format {fields['format']}: upgrade AGL")
            return cls(**fields)
        except (ValueError, KeyError, TypeError):
            raise UsageError(f"{path} is damaged: restore it, or use another checkpoint") from None

    def save(self, folder: Path) -> None:
        (folder / FILE).write_text(self.model_dump_json(indent=2), encoding="utf-8")
