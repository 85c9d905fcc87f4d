"""TRL's side of train_step.py. It runs in TRL's own environment, on a job given as JSON."""

import importlib
import json
import sys
import tempfile
import time
import zlib
from typing import Any

import peft
import transformers
import vllm_server

trl, datasets = map(importlib.import_module, ("trl", "datasets"))
job = json.loads(sys.argv[1])
with open(job["tasks"], encoding="utf-8") as file:
    tasks = {task["prompt"]: task for task in map(json.loads, file)}
tokenizer: Any = transformers.AutoTokenizer.from_pretrained(job["model"])
totals = {"generation_seconds": 0.0, "response_tokens": 0}


def sample(histories: list[list[int]], trainer: Any, *, is_first_turn: bool) -> list[list[int]]:
    if not job["vllm"]:
        return trainer._generate_single_turn(histories, None, {}, 8)[0]
    # TRL's own client sends weights over NCCL, which needs a GPU. So here it is spared that work.
    n = 8 if is_first_turn else 1
    return vllm_server.sample(job["vllm"], histories[::n], n, trainer.args.max_completion_length)


def roll_out(prompts: list[Any], trainer: Any) -> dict[str, Any]:
    """As TRL's own tool loop: one call of its sampler a turn, and one row for each rollout."""
    rendered = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
    outputs = [tasks[prompt[0]["content"]]["tool_outputs"] for prompt in prompts]
    completions, masks = [[] for _ in prompts], [[] for _ in prompts]
    totals["generation_seconds"] = 0.0  # of the last step
    for turn in range(len(outputs[0]) + 1):
        started, histories = (
            time.monotonic(),
            [a + b for a, b in zip(rendered, completions, strict=True)],
        )
        replies = sample(histories, trainer, is_first_turn=turn == 0)
        totals["generation_seconds"] += time.monotonic() - started
        for reply, own, completion, mask in zip(replies, outputs, completions, masks, strict=True):
            text = "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
            tool = tokenizer.encode(text.format(own[turn])) if turn < len(own) else []
            completion += reply + tool
            mask += [1] * len(reply) + [0] * len(tool)
            totals["response_tokens"] += len(reply)
    return {
        "prompt_ids": rendered,
        "completion_ids": completions,
        "logprobs": None,
        "env_mask": masks,
    }


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]


class Clock(transformers.TrainerCallback):
    def on_step_end(self, *_: Any, **__: Any) -> None:
        print("step ended", flush=True)

    on_train_begin = on_step_end


with tempfile.TemporaryDirectory() as folder:
    config = trl.GRPOConfig(
        folder,
        max_steps=job["steps"],
        num_generations=8,
        max_completion_length=next(iter(tasks.values()))["reply_tokens"],
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=8 * job["tasks_per_step"] // job["micro_batch"],
        use_transformers_continuous_batching=job["continuous"],
        transformers_continuous_batching_config={
            "num_blocks": 48 * job["tasks_per_step"],
            "max_batch_tokens": 512,
        },
        model_init_kwargs={"dtype": job["dtype"]},
        bf16=job["dtype"] == "bfloat16",
        use_cpu=job["device"] == "cpu",
        gradient_checkpointing=False,
        learning_rate=1e-6,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"prompt": [{"role": "user", "content": prompt}]} for prompt in tasks]
    trainer = trl.GRPOTrainer(
        job["model"],
        reward,
        config,
        datasets.Dataset.from_list(rows),
        callbacks=[Clock()],
        peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        rollout_func=roll_out,
    )
    # TRL also stops at the template's end of turn, which would cut its replies short of ours.
    never = trainer.eos_token_ids = [tokenizer.eos_token_id]
    trainer.generation_config.eos_token_id = trainer.generation_kwargs["eos_token_id"] = never
    trainer.train()
print(json.dumps(totals))
