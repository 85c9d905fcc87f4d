"""Writes rows to verl's TransferQueue, in the form that its own agent loop does."""

import logging
import secrets
from collections.abc import Sequence
from typing import Any

import torch
import transfer_queue
from transfer_queue import KVBatchMeta
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from agl_algorithm_verl._rows import Row

# On a small machine it warns of its thread count at every write.
logging.getLogger("transfer_queue.utils.common").addFilter(lambda r: r.levelno > logging.WARNING)

_PARTITION = "train"


def fields_of(row: Row) -> dict[str, Any]:
    ids, mask = torch.tensor(row.prompt + row.response), torch.tensor(row.mask)
    return {
        "uid": str(row.group),  # what verl's own estimators group by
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


def keyed(rows: Sequence[Row]) -> dict[str, Row]:
    """The middle number is the rollout's: verl counts each once in its group's baseline."""
    batch = secrets.token_hex(4)
    return {f"{batch}-{row.group}_{row.rollout}_{n}": row for n, row in enumerate(rows)}


def put(rows: dict[str, Row]) -> KVBatchMeta:
    tags = [
        {
            "prompt_len": len(row.prompt),
            "response_len": len(row.response),
            "seq_len": len(row.prompt) + len(row.response),
            "min_global_steps": min(row.versions),
            "max_global_steps": max(row.versions),
        }
        for row in rows.values()
    ]
    fields = list_of_dict_to_tensordict(list(map(fields_of, rows.values())))
    transfer_queue.kv_batch_put(list(rows), _PARTITION, fields, tags)
    return KVBatchMeta(keys=list(rows), tags=tags, partition_id=_PARTITION)


def read(batch: KVBatchMeta, field: str) -> dict[str, torch.Tensor]:
    found = transfer_queue.kv_batch_get(batch.keys, _PARTITION, select_fields=[field])
    return dict(zip(batch.keys, found[field].unbind(0), strict=True))


def write(batch: KVBatchMeta, values: dict[str, list[float]], *fields: str) -> KVBatchMeta:
    """A row that verl added as padding has one token, and gets 0."""
    rows = [dict.fromkeys(fields, torch.tensor(values.get(key, [0.0]))) for key in batch.keys]
    return transfer_queue.kv_batch_put(batch.keys, _PARTITION, list_of_dict_to_tensordict(rows))


def clear(batch: KVBatchMeta) -> None:
    transfer_queue.kv_clear(keys=batch.keys, partition_id=_PARTITION)
