"""Writes a run's weights and prompts as a folder that needs nothing of AGL."""

import os
import shutil
import tempfile
from pathlib import Path

from agl._contracts import lessons
from agl._contracts.engine import EngineSpec, TrainableEngine
from agl._contracts.errors import UsageError
from agl._contracts.options import options_of, parse
from agl._contracts.registry import load_plugin
from agl._gateway.options import CallOptions
from agl._reports.model_card import model_card
from agl._storage.lineage import locate, resolve_model, resolve_prompts
from agl._storage.release_choice import model_to_use
from agl._storage.run_folder import RunFolder


async def export(
    source: Path, out: Path, dtype: str | None = None, *, adapter: bool = False
) -> None:
    """`source` is a run folder, or one checkpoint in it."""
    if not (located := locate(str(source))):
        RunFolder.existing(source)  # which says why not
    assert located
    folder, checkpoint = located
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} already exists: name a new or empty folder")
    model, prompts = resolve_model(str(checkpoint)), resolve_prompts(str(checkpoint))
    has_weights = Path(model).resolve().is_relative_to(folder.path.resolve())
    if not (has_weights or _text_files(prompts)):
        raise UsageError(f"{source} changed no weights and no prompt: its model is {model}")
    chosen, is_start = model_to_use(str(source))
    if is_start and (adapter or not has_weights):
        raise UsageError(f"{source} has nothing better to export than what it began with")
    if chosen != str(source):
        model, prompts = resolve_model(chosen), resolve_prompts(chosen)
        checkpoint = folder.checkpoints.folder(0) if is_start else Path(chosen)
    out = out.resolve()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}-", dir=out.parent))
    except OSError as error:
        raise UsageError(f"{out}: cannot be written ({error.strerror})") from None
    try:
        (written := scratch / "model").mkdir()
        mode = written.stat().st_mode  # what the umask allows
        if has_weights:
            await _export_weights(folder, model, written, dtype, adapter)
            card = await model_card(folder, checkpoint, is_adapter=adapter)
            (written / "README.md").write_text(card, encoding="utf-8")
        for name, text in _text_files(prompts).items():
            (written / name).write_text(text, encoding="utf-8")
        for path in written.rglob("*"):  # safetensors writes files that only their owner can read
            os.chmod(path, mode if path.is_dir() else mode & 0o666)
        if out.exists():
            out.rmdir()
        written.rename(out)
    finally:
        shutil.rmtree(scratch)


def _text_files(prompts: dict[str, str]) -> dict[str, str]:
    files = {f"{name}.prompt.txt": text for name, text in lessons.templates(prompts).items()}
    for agent, text in lessons.by_agent(prompts).items():
        if text:
            files[f"{lessons.name_for(agent).removeprefix('agl.')}.txt"] = f"{text}\n"
    return files


async def _export_weights(
    folder: RunFolder, model: str, out: Path, dtype: str | None, adapter: bool
) -> None:
    settings = folder.record["settings"]
    name, calls = settings["engine"] or "torch", parse(CallOptions, settings)
    pins = folder.record.get("pins", {})
    spec = EngineSpec(model, device="cpu", pins=pins, request_defaults=calls.request_defaults)
    engine_class = load_plugin("engine", name)
    engine = engine_class(spec, options_of(engine_class)())
    if not isinstance(engine, TrainableEngine):
        raise UsageError(f"the {name} engine cannot export")
    await engine.learner.export(out, dtype, adapter=adapter)
