"""Compares three readings of a run: the page's, that of `agl status --json`, and a plain count."""

import json
import re
from collections import Counter
from statistics import fmean

import pytest
from harness import Stored, run_agl
from playwright.sync_api import expect

from .pages import beside_the_browser, click, column, found, shown, tab

_TILES = """() => [...document.querySelectorAll(".tiles > .card")].map((card) => [
  card.closest("[data-key^=evaluation]")?.dataset.key ?? "",
  card.dataset.key,
  [...card.children].slice(1).map((each) => each.innerText).join(" "),
])"""


def status_of(run):
    return json.loads(beside_the_browser(run_agl, "status", run, "--json").stdout)


def assert_figures_agree(page, run, state):
    """The page must be at this run's overview."""
    status = status_of(run)
    assert status["state"] == state
    _assert_equal_to_a_count(status, Stored(run).rollouts)
    tiles = {(of, label): _numbers(text) for of, label, text in page.evaluate(_TILES)}
    wanted = {key: pytest.approx(each, abs=5.1e-4) for key, each in _tiles(status).items()}
    assert tiles == wanted
    expect(page.locator("#state")).to_have_text(state)
    _assert_lists_agree(page, status)
    return status


def _numbers(text):
    found = re.findall(r"(?<![\w.])[-+]?\d[\d,]*(?:\.\d+)?", text.replace("95% interval", ""))
    return [float(each.replace(",", "")) for each in found]


def _some(*counts):
    """A page leaves out a count of none."""
    return list(filter(None, counts))


def _tiles(status):
    """Every number that each tile should show, in order."""
    counts, tiles = status["rollouts"], {}
    total, left = sum(counts.values()), counts["queued"] + counts["running"]
    if status["hosted"]:
        score = status["evaluations"][0]["score"]
        mean = [score["mean_reward"], score["scored"], score["tasks"]]
        return {("", "Mean reward"): mean, ("", "Conversations"): [total, *_some(left)]}
    rest = _some(counts["failed"], left, counts["cancelled"], sum(status["dropped"].values()))
    tiles["", "Rollouts"] = [total, counts["succeeded"], *rest]
    if status["metrics"] or not status["evaluations"]:
        tiles["", "Step"] = [status["step"], *[status["best_step"]] * bool(status["before"])]
    if rewards := status["training"]:
        tiles["", "Training reward"] = [
            n for e in rewards[::-1] for n in (e["mean_reward"], e["step"])
        ]
    if status["after"]:
        before = status["before"]
        since = before and [before["mean_reward"], status["validation"][0]["step"]]
        tiles |= _result_tiles("", "Validation", status, status["after"], since)
    for number, each in enumerate(status["evaluations"]):
        of, baseline = f"evaluation-{number}", each["baseline_score"]
        tiles |= _result_tiles(of, "Score", each, each["score"], [] if baseline else None)
        if baseline:
            tiles[of, "Baseline"] = _score(baseline)
    return tiles


def _score(score):
    mean = [] if score["mean_reward"] is None else [score["mean_reward"]]
    return [*mean, score["scored"], score["tasks"], *_some(score["failed"], score["unfinished"])]


def _result_tiles(of, label, result, score, since):
    tasks, change = result["task_counts"], result["change"]
    tiles = {(of, label): [*_score(score), *_some(tasks["wrong"])]}
    if since is not None:
        moved = [tasks["fixed"], tasks["broken"], *_some(tasks["newly_failed"])]
        interval = [change["low"], change["high"], change["pairs"]]
        tiles[of, "Change"] = [change["difference"], *since, *interval, *moved]
    if result["constant"]:
        tiles[of, "A constant answer"] = [round(100 * result["constant"]["share"], 1)]
    return tiles


def _assert_lists_agree(page, status):
    """Each count leads to a list of that length."""
    tab(page, "Rollouts")
    assert found(page) == sum(status["rollouts"].values())
    for name in ("running", "succeeded") if status["hosted"] else status["rollouts"]:
        page.get_by_label("Status").select_option(name)
        assert found(page) == status["rollouts"][name], name
    tab(page, "Dropped")
    rows = [*status["dropped"].items(), *status["failures"].items()]
    assert column(page, "Rollouts").all_inner_texts() == [f"{n:,}" for _, n in rows]
    for place, (reason, count) in enumerate(rows):
        shown(page).locator("tbody a").nth(place).click()
        expect(page.locator("h1")).to_have_text("Rollouts")
        assert found(page) == count, reason
        click(page, "Dropped")


def _assert_equal_to_a_count(status, rollouts):
    """For runs whose rewards are 0 or more, with no emitted rewards, parts or samples."""
    has_ended = status["state"] != "running" and not status["hosted"]
    statuses, dropped = Counter(), Counter()
    for each in rollouts:
        is_cut = has_ended and each.status in ("queued", "running")
        is_unused = has_ended and each.mode == "train" and not each.trained
        statuses["cancelled" if is_cut else each.status] += 1
        dropped[each.dropped or ("interrupted" if is_cut or is_unused else None)] += 1
    assert +Counter(status["rollouts"]) == statuses
    assert status["dropped"] == {reason: n for reason, n in dropped.items() if reason}
    assert status["failures"] == Counter(each.reason for each in rollouts if each.reason)

    def at(mode, step):
        return [each for each in rollouts if (each.mode, each.step) == (mode, step)]

    for mode, name in (("train", "training"), ("val", "validation")):
        for each in status[name]:
            assert each["mean_reward"] == pytest.approx(_mean(at(mode, each["step"])))
    if steps := [each["step"] for each in status["validation"]]:
        first = at("val", steps[0]) if steps[1:] else []
        _assert_result(status, status["before"], status["after"], first, at("val", steps[-1]))
    for number, each in enumerate(status["evaluations"]):
        passes = at("eval", 2 * number + 1), at("eval", 2 * number)
        _assert_result(each, each["baseline_score"], each["score"], *passes)
    assert 2 * len(status["evaluations"]) > max(
        [-1, *(r.step for r in rollouts if r.mode == "eval")]
    )


def _value(rollout):
    return 0.0 if rollout.earnings.fault == "policy" else rollout.reward


def _mean(rollouts):
    values = [value for value in map(_value, rollouts) if value is not None]
    return fmean(values) if values else None


def _assert_result(result, old_score, new_score, old, new):
    for score, rollouts in ((old_score, old), (new_score, new)):
        counted = {
            "tasks": len(rollouts),
            "scored": sum(_value(each) is not None for each in rollouts),
            "failed": sum(each.status == "failed" for each in rollouts),
            "unfinished": sum(each.status not in ("succeeded", "failed") for each in rollouts),
            "mean_reward": pytest.approx(_mean(rollouts)),
        }
        assert {name: score[name] for name in counted} == counted if rollouts else score is None
    if new[0].is_from_use:
        return
    pairs = list(zip(old, new, strict=False))
    gains = [_value(b) - _value(a) for a, b in pairs if None not in (_value(a), _value(b))]
    assert result["task_counts"] == {
        "fixed": sum(gain > 0 for gain in gains),
        "broken": sum(gain < 0 for gain in gains),
        "newly_failed": sum((a.status, b.status) == ("succeeded", "failed") for a, b in pairs),
        "wrong": sum(_value(each) is not None and _value(each) < 1 for each in new),
    }
    if gains:
        change = result["change"]
        assert (change["difference"], change["pairs"]) == (pytest.approx(fmean(gains)), len(gains))
    if answers := Counter(each.task["answer"] for each in new if "answer" in each.task):
        assert result["constant"]["share"] == pytest.approx(max(answers.values()) / len(new))
