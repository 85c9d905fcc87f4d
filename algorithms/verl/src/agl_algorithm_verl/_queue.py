"""Writes rows to verl's TransferQueue, in the form that its own agent loop does."""

import logging
from typing import Any

import torch
import transfer_queue
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from agl_algorithm_verl._rows import Row

# On a small machine it warns of its thread count at every write.
logging.getLogger("transfer_queue.utils.common").addFilter(lambda r: r.levelno > logging.WARNING)


def fields_of(uid: str, row: Row) -> dict[str, Any]:
    ids, mask = torch.tensor(row.prompt + row.response), torch.tensor(row.mask)
    return {
        "uid": f"{uid}-{row.subgroup}" if row.subgroup else uid,  # what verl's GRPO groups by
        "prompts": ids[: len(row.prompt)],
        "responses": ids[len(row.prompt) :],
        "input_ids": ids,
        "position_ids": torch.arange(len(ids)),
        "response_mask": mask,
        "loss_mask": mask,
        "rollout_log_probs": torch.tensor(row.logprobs),
        "rm_scores": torch.tensor(row.rewards),
        "num_turns": len(row.versions),
        "data_source": "agl",
    }


def keyed(uid: str, rollouts: list[list[Row]]) -> dict[str, Row]:
    """The middle number is the rollout's: verl counts each once in its group's baseline."""
    return {f"{uid}_{n}_{i}": row for n, rows in enumerate(rollouts) for i, row in enumerate(rows)}


async def put(partition: str, uid: str, step: int, rollouts: list[list[Row]]) -> None:
    """With no rollouts the task has failed, and verl draws another in its place."""
    if rows := keyed(uid, rollouts):
        tags = [
            {
                "status": "success",
                "is_padding": not any(row.mask),
                "prompt_len": len(row.prompt),
                "response_len": len(row.response),
                "seq_len": len(row.prompt) + len(row.response),
                "global_steps": step,
                "min_global_steps": min(row.versions),
                "max_global_steps": max(row.versions),
            }
            for row in rows.values()
        ]
        fields = list_of_dict_to_tensordict([fields_of(uid, row) for row in rows.values()])
        await transfer_queue.async_kv_batch_put(list(rows), partition, fields, tags)
    status = {"status": "finished" if rows else "failure"}
    await transfer_queue.async_kv_put(uid, partition, tag=status)
