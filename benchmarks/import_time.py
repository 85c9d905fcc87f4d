"""Print the median seconds that `import agl` takes in a fresh process."""

import statistics
import subprocess
import sys

PROGRAM = "import time; t = time.perf_counter(); import agl; print(time.perf_counter() - t)"

if __name__ == "__main__":
    times = [float(subprocess.check_output([sys.executable, "-c", PROGRAM])) for _ in range(21)]
    print(f"{statistics.median(times):.3f} s (from {min(times):.3f} to {max(times):.3f})")
