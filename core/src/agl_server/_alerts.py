"""Which rollouts raise an alert, and what it says."""

from agl.plugin import Rollout, Store


def is_given_up(rollout: Rollout) -> bool:
    """Whether it used up its retries. A policy or reward failure is a result, and no alert."""
    if earned := rollout.stored_earnings:
        return earned.fault == "world"
    return (
        rollout.status == "failed" and not rollout.exhausted and rollout.earnings.fault != "reward"
    )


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
