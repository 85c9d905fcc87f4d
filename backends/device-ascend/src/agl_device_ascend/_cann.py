"""Whether the installed CANN toolkit suits the installed torch-npu. It imports neither."""

import os
import re
from pathlib import Path

from packaging.version import Version

# The lowest CANN for each torch-npu, from its COMPATIBILITY.en.md. An unlisted release takes the
# entry before it in its series, and a newer series takes the last entry.
_NEEDS = {
    "2.6.0": "8.2",
    "2.6.0.post3": "8.3",
    "2.6.0.post5": "8.5",
    "2.7.1": "8.3",
    "2.7.1.post2": "8.5",
    "2.7.1.post4": "9.0",
    "2.7.1.post8": "9.1",
    "2.8.0": "8.3",
    "2.8.0.post2": "8.5",
    "2.8.0.post4": "9.0",
    "2.9.0": "8.5",
    "2.9.0.post2": "9.0",
    "2.9.0.post6": "9.1",
    "2.10.0.post4": "9.1",
    "2.11.0": "9.1",
}


def needed_by(torch_npu: str) -> str | None:
    ours = Version(torch_npu)
    if ours >= Version("2.11"):
        return _NEEDS["2.11.0"]
    series = [v for v in _NEEDS if Version(v).release[:2] == ours.release[:2]]
    return next((_NEEDS[v] for v in reversed(series) if Version(v) <= ours), None)


def installed(home: Path) -> str | None:
    for pattern in ("ascend_*_install.info", "*/ascend_*_install.info"):
        for path in sorted(home.glob(pattern)):
            if found := re.search(r"(?m)^version=(\d+\.\d+\S*)", path.read_text(errors="replace")):
                return found[1]
    return None


def problem(torch_npu: str) -> str | None:
    needed = needed_by(torch_npu)
    wanted = f"CANN {needed}" if needed else "CANN"
    home = os.environ.get("ASCEND_HOME_PATH", "")
    if not os.path.isdir(home):
        return f"install {wanted} with the NPU's driver, and source its set_env.sh"
    found = installed(Path(home))
    if needed and found and Version(".".join(found.split(".")[:2])) < Version(needed):
        return f"torch-npu {torch_npu} needs {wanted}, and {home} holds {found}: upgrade CANN"
    return None
