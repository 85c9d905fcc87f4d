"""Choosing CUDA, and saying what it lacks. No GPU takes part."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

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


def test_attention_is_kept_from_cudnn():
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]):
        CUDA().setup()
        assert torch.backends.cuda.flash_sdp_enabled()
        assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(("visible", "names"), [("", ["0", "1"]), ("3, GPU-a,9", ["3", "GPU-a"])])
def test_each_visible_gpu_can_be_given_to_a_process(monkeypatch, visible, names):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert CUDA().environments() == [{"CUDA_VISIBLE_DEVICES": name} for name in names]
