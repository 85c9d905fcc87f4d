"""What a machine lacks, from its packages' versions and CANN's files. No NPU takes part."""

import pytest

from agl_device_ascend import _ascend


@pytest.mark.parametrize(
    ("torch_npu", "cann", "visible", "message"),
    [
        (None, None, "", "install CANN, the NPU's driver and torch-npu==2.9.*"),
        ("2.8.0", "9.0.0", "", "does not fit torch 2.9.0"),
        ("2.9.0", None, "", "install CANN 8.5"),
        ("2.9.0.post3", "8.5.RC1", "", "needs CANN 9.0"),
        ("2.9.0", "8.5.0", "1,0", "lowest first"),
        ("2.9.0", "9.1.0", "0,1", "torch-npu fails to load"),
    ],
)
def test_it_says_what_to_install(torch_npu, cann, visible, message, tmp_path, monkeypatch):
    monkeypatch.setattr(_ascend, "_version", {"torch": "2.9.0", "torch-npu": torch_npu}.get)
    monkeypatch.setattr(_ascend, "_npu", lambda: 1 / 0)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path) if cann else "")
    (tmp_path / "ascend_toolkit_install.info").write_text(f"package_name=x\nversion={cann}\n")
    assert message in _ascend.Ascend().missing()


def test_each_visible_npu_can_be_given_to_a_process(monkeypatch):
    monkeypatch.setenv(name := "ASCEND_RT_VISIBLE_DEVICES", "2, 5")
    assert _ascend.Ascend().environments() == [{name: "2"}, {name: "5"}]
