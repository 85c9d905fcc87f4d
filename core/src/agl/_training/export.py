"""Writes a run's weights and prompts as a folder that needs nothing of AGL."""

import shutil
import tempfile
from pathlib import Path

from agl._contracts import registry
from agl._contracts.capabilities import Exports
from agl._contracts.engine import EngineSpec
from agl._contracts.errors import UsageError
from agl._contracts.options import options_of
from agl._storage.lineage import resolve_model, resolve_prompts
from agl._storage.run_folder import RunFolder


async def export(source: Path, out: Path) -> None:
    """`source` is a run folder, or one checkpoint in it."""
    is_checkpoint = source.parent.name == "checkpoints" and source.is_dir()
    folder = RunFolder.existing(source.parent.parent if is_checkpoint else source)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} already exists: name a new or empty folder")
    model = resolve_model(str(source))
    has_weights = Path(model).resolve().is_relative_to(folder.path.resolve())
    prompts = resolve_prompts(str(source))
    if not (has_weights or prompts):
        raise UsageError(f"{source} changed no weights and no prompt: its model is {model}")
    out = out.resolve()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}-", dir=out.parent))
    except OSError as error:
        raise UsageError(f"{out}: cannot be written ({error.strerror})") from None
    try:
        if has_weights:
            await _engine(folder, model).export(scratch / "model")
        (scratch / "model").mkdir(exist_ok=True)
        for name, template in prompts.items():
            (scratch / "model" / f"{name}.prompt.txt").write_text(template, encoding="utf-8")
        if out.exists():
            out.rmdir()
        (scratch / "model").rename(out)
    finally:
        shutil.rmtree(scratch)


def _engine(folder: RunFolder, model: str) -> Exports:
    engine_class = registry.load_plugin("engine", folder.record["settings"]["engine"] or "torch")
    engine = engine_class(EngineSpec(model, device="cpu"), options_of(engine_class)())
    if not isinstance(engine, Exports):
        raise UsageError(f"the engine of {folder.path} cannot export its weights")
    return engine
