"""Checks that verl's trainer scores tokens as its sampler did."""

from collections.abc import Mapping
from typing import Any

from agl import AGLError

GAP = "agl/logprob_gap"


def measure(batch: Any) -> float:
    """The mean size of the errors. In verl's own `rollout_corr/kl`, opposite errors cancel."""
    errors = (batch["old_log_probs"] - batch["rollout_log_probs"])[batch["response_mask"].bool()]
    return errors.abs().mean().item() if len(errors) else 0.0


def checked(logged: Mapping[str, Any], step: int, most: float) -> float:
    if GAP not in logged:
        raise AGLError(
            f"verl did not compare its trainer with its sampler, so step {step} was not kept: "
            "install the release of verl that agl-algorithm-verl asks for"
        )
    gap = float("nan" if logged[GAP] is None else logged[GAP])
    if not gap <= most:
        raise AGLError(
            f"verl's trainer and its sampler disagree by {gap:.3f} nats a token, so "
            f"step {step} was not kept: check their dtypes, or raise max_logprob_gap"
        )
    return gap
