"""Which rollouts raise an alert, and what it says."""

from agl.plugin import Rollout, Store


def is_given_up(rollout: Rollout) -> bool:
    """A rollout that used up its calls, or whose reward was no number, is never tried again."""
    is_final = rollout.exhausted or (rollout.reason or "").startswith(("reward_", "span_too_large"))
    return rollout.status == "failed" and not is_final


def alert(rollout: Rollout) -> dict[str, str | None]:
    # Chat tools render `text` as markup, so the agent's own words stay out of it.
    return {
        "text": f"Rollout {rollout.id} of run {rollout.run} used up its attempts: {rollout.reason}",
        "run": rollout.run,
        "rollout": rollout.id,
        "reason": rollout.reason,
        "error": (rollout.error or "").partition("\n")[0][:500],
    }


async def webhook_body(store: Store, rollout: Rollout) -> object:
    return alert(rollout)
