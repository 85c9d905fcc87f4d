"""The rollouts that wait for a human score, and the taking of one."""

import contextlib
import dataclasses
from collections.abc import Sequence

from pydantic import BaseModel, Field

from agl.plugin import Filter, RequestError, Rollout, RunState, StoredRun
from agl_dashboard._listing import AWAITING_REVIEW
from agl_dashboard._transcripts import Json, transcript

_MOST_HELD = 1000  # twice as many as a run lets wait
_WAITING, _SCORED = 16, 32


class Review(BaseModel):
    rollout: str = Field(pattern=r"^[\w-]{1,100}$")
    score: float = Field(ge=0, le=1, strict=True)
    replaces: float | None = None
    """The score that the reviewer saw, or null. If the stored score differs, the reply is 409."""


async def reviews(run: StoredRun, now: RunState, in_use: Sequence[str]) -> Json:
    """`in_use` names the rollouts that a reviewer has in view. They stay, whatever befell them."""
    held = await run.store.scan(run.id, Filter(dropped=AWAITING_REVIEW), limit=_MOST_HELD)
    held.sort(key=lambda each: (each.step, each.group, each.id))
    waiting = [each for each in held if not (each.earnings.human_scores or each.earnings.fault)]
    scored = [each for each in held if each.earnings.human_scores]
    shown = {"rollouts": waiting[:_WAITING], "scored": scored[-_SCORED:], "kept": []}
    for id in set(in_use) - {each.id for some in shown.values() for each in some}:
        with contextlib.suppress(KeyError):
            shown["kept"] += [each for each in await run.store.rollouts([id]) if each.run == run.id]
    return {"waiting": len(waiting), "correctable": len(scored)} | {
        name: [transcript(await run.trajectory(each), now) for each in some]
        for name, some in shown.items()
    }


async def take_score(run: StoredRun, rollout: Rollout, review: Review) -> float | None:
    """Returns the score that it replaces."""
    if rollout.dropped != AWAITING_REVIEW:
        raise RequestError("this rollout does not wait for a score", "not_waiting", 409)
    earned = (await run.trajectory(rollout)).rollout.earnings
    given = earned.human_scores[-1] if earned.human_scores else None
    if "replaces" in review.model_fields_set and given not in (review.replaces, review.score):
        message = f"someone else has just scored it {given}: score it again to replace that"
        raise RequestError(message, "already_scored", 409)
    if given != review.score:
        scored = dataclasses.replace(earned, human_scores=[*earned.human_scores, review.score])
        await run.store.put_earnings({rollout.id: scored})
    return given
