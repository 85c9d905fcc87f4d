"""Writes a run's weights as a folder that needs nothing of AGL."""

import shutil
import tempfile
from pathlib import Path

from agl import _plugins
from agl._errors import UsageError
from agl._folder import RunFolder, resolve_model
from agl._interfaces import EngineSpec, TrainableEngine
from agl._options import options_of


async def export(source: Path, out: Path) -> None:
    """`source` is a run folder, or one checkpoint in it."""
    is_checkpoint = source.parent.name == "checkpoints" and source.is_dir()
    folder = RunFolder.existing(source.parent.parent if is_checkpoint else source)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} already exists: name a new or empty folder")
    model = resolve_model(str(source))
    engine_class = _plugins.load_plugin("engine", folder.record["settings"]["engine"] or "torch")
    engine: TrainableEngine = engine_class(
        EngineSpec(model, device="cpu"), options_of(engine_class)()
    )
    out = out.resolve()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}-", dir=out.parent))
    except OSError as error:
        raise UsageError(f"{out}: cannot be written ({error.strerror})") from None
    try:
        await engine.export(scratch / "model")
        if out.exists():
            out.rmdir()
        (scratch / "model").rename(out)
    finally:
        shutil.rmtree(scratch)
