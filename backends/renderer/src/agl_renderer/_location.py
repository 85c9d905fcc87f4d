"""Where a model's files are: in a folder, or in one commit of a hub repository."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers.utils.hub import cached_file

ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Location:
    name: str
    revision: str | None = None
    """A commit, so that no file comes from a later one. None for a folder."""

    @classmethod
    def of(cls, model: str, revision: str | None) -> "Location":
        """`revision` may be a branch or a tag too. Raises OSError."""
        if Path(model).exists():
            return cls(str(Path(model).resolve()))
        try:
            path = cached_file(model, "config.json", revision=revision)
        except OSError:
            if not (path := cls(model, revision).find(ADAPTER_CONFIG)):
                raise
        path = path or cached_file(model, ADAPTER_CONFIG, revision=revision)
        return cls(model, Path(str(path)).parent.name)  # the cache has a folder for each commit

    def find(self, file: str) -> str | None:
        """The file's local path, after downloading it if need be. None if there is no such file."""
        try:
            return cached_file(self.name, file, revision=self.revision)
        except OSError:
            return None

    def download(self) -> str:
        """The folder of this commit, without its copies of the weights for other programs."""
        others = ["*/*", "*.gguf", "*.onnx", "*.h5", "*.msgpack", "*.pth", "consolidated*"]
        return snapshot_download(self.name, revision=self.revision, ignore_patterns=others)
