"""Choosing CUDA, and saying what it lacks. No GPU takes part."""

import pytest
import torch

from agl import UsageError
from agl.plugin import find_device
from agl_device_cuda._cuda import CUDA


def test_auto_takes_it_over_the_cpu_only_where_it_works(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for works in (True, False):
        monkeypatch.setattr(torch.cuda, "is_available", lambda works=works: works)
        assert isinstance(find_device("auto"), CUDA) == works


def test_it_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match=r"NVIDIA's driver.*a CUDA build of torch"):
        find_device("cuda")
