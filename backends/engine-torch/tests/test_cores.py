"""The engine leaves other programs the cores that they use."""

import torch

from agl_engine_torch._model import cores


def test_threads_follow_the_free_cores(monkeypatch):
    # Of eight cores, others take none, then 5.9, then all, then 0.3. The last window is too short.
    taken = [(0, 0), (2, 0), (4, 11.8), (6, 27.8), (8, 28.4), (8.1, 29.2)]
    now, threads, seen = taken[0], [4], []
    monkeypatch.setattr(cores, "_read", lambda: cores._Reading(*now, 8))
    monkeypatch.setattr(cores, "most_threads", lambda: 4)
    monkeypatch.setattr(cores, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    free = cores.FreeCores()
    for now in taken[1:]:  # noqa: B007
        free.adjust()
        seen.append(threads[-1])
    assert seen == [4, 2, 1, 4, 4]
