"""Which of a run's models `agl export` and `agl host` hand back: never a clearly worse one."""

import logging
import shlex
from pathlib import Path

from agl._storage.lineage import locate
from agl._storage.run_folder import RECORD

logger = logging.getLogger("agl")


def model_to_use(model: str) -> tuple[str, bool]:
    """The model, and whether it is the one that the run began with. It logs any change of plan.

    Only a bare run folder is ever replaced: `RUN@last` and `RUN@12` are taken at their word.
    """
    if not (Path(model, RECORD).is_file() and (located := locate(model))):
        return model, False
    folder, kept = located[0], located[0].checkpoints.steps()
    ranking = folder.record.get("best_first", [])
    best = next((step for step in ranking if step in (0, *kept)), None)
    if best == 0 and len(ranking) > 1:
        logger.warning("Nothing was gained: no checkpoint beat the model that the run began with.")
    if best is None or best == kept[-1] or not (loss := folder.record.get("latest_loss")):
        return model, False
    logger.warning(
        "Step %d scored %.3f below step %d (paired 95%% interval %+.3f to %+.3f), so this is %s. "
        "For the latest checkpoint, name %s",
        *(loss["step"], -loss["difference"], loss["against"], loss["low"], loss["high"]),
        f"step {best}, the best" if best else "the model that the run began with",
        shlex.quote(f"{Path(model)}@last"),
    )
    if best in kept:
        return str(folder.checkpoints.folder(best)), best == 0
    return folder.record.get("start") or folder.record["settings"]["model"], True
