"""`agl export` and `agl host` do not hand back a checkpoint that is clearly worse than another."""

import json

import torch
import transformers
from harness import agl_in_thread, ask, post, run_agl, say, summary

import agl

ROLLOUTS = 12


def trained(folder, model, scores):
    """A step for each score but the first. Validation gets those, and training gets noise."""
    counter = folder / "validated"

    def solve(task, llm):
        reply = ask(llm, "Hi")
        if task["n"] < 0:
            return float(sum(map(ord, reply)))
        with counter.open("a") as file:
            file.write(".")
        score = scores[(counter.stat().st_size - 1) // ROLLOUTS]
        return float(task["n"] < score * ROLLOUTS)

    settings = {"steps": len(scores) - 1, "val_every": 1, "max_tokens": 8, "learning_rate": 0.1}
    trainer = agl.Trainer(model=model, run=folder / "run", adapters=[], **settings)
    return trainer.fit(solve, [{"n": -1}], [{"n": n} for n in range(ROLLOUTS)])


def exported(source, out):
    done = run_agl("export", source, out)
    assert done.returncode == 0, done.stderr
    return weights(out)


def weights(model):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model)
    return torch.cat([each.flatten() for each in loaded.parameters()])


def hosted(model):
    with agl_in_thread("host", model) as url:
        llm = agl.LLM(base_url=f"{url}/v1", api_key="", model="any")
        return json.dumps(post(llm, {"messages": say("Hi")})[1]["choices"])


def test_the_best_takes_the_place_of_a_clearly_worse_latest(tmp_path, tiny, caplog):
    result, run = trained(tmp_path, tiny, [0.25, 1, 0.25]), tmp_path / "run"
    assert result.best_change.low > 0 and summary(run)["best_change"] == vars(result.best_change)
    assert torch.equal(best := exported(run, tmp_path / "a"), exported(f"{run}@1", tmp_path / "b"))
    assert caplog.text.count("so this is step 1, the best") == 1 and "run@last" in caplog.text
    assert not torch.equal(best, exported(f"{run}@last", tmp_path / "c"))
    assert hosted(run) == hosted(f"{run}@1") != hosted(f"{run}@last")


def test_if_the_start_was_best_nothing_was_gained(tmp_path, tiny, caplog):
    trained(tmp_path, tiny, [1, 0.25])
    run = tmp_path / "run"
    assert torch.equal(exported(run, tmp_path / "a"), weights(tiny))
    assert "Nothing was gained" in caplog.text
    assert hosted(run) != hosted(f"{run}@last")
    assert run_agl("export", run, tmp_path / "b", "--adapter").returncode == 2


def test_a_fall_that_may_be_chance_keeps_the_latest(tmp_path, tiny):
    trained(tmp_path, tiny, [0.25, 1, 11 / 12])
    run = tmp_path / "run"
    assert torch.equal(exported(run, tmp_path / "a"), exported(f"{run}@2", tmp_path / "b"))
