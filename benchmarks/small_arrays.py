"""What `--distribute` costs a script with little work: our time over plain Python's.

python benchmarks/small_arrays.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scripts import DISTRIBUTE

RUNS = 11
CASES = {
    "a + b, 16 elements": (4, "c = a + b"),
    "a + b, 19,600 elements": (140, "c = a + b; c[0, 0]"),
    "a chain of four ops, 19,600": (140, "c = (a + b) * a - b * 2; c[0, 0]"),
    "a stencil, 19,600": (
        140,
        "a[1:-1, 1:-1] = (a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:]) * 0.25",
    ),
}
LOOP = """
import time, numpy as np
def work(a, b):
    began = time.perf_counter()
    for _ in range(2000): {line}
    return time.perf_counter() - began
print(min(work(np.random.rand({side}, {side}), np.random.rand({side}, {side})) for _ in range(5)))
"""
# Otherwise glibc gives NumPy's temporaries of this size back to the system, which would flatter us.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": "100000000", "MALLOC_MMAP_THRESHOLD_": "10000000"}


def seconds(command: list[str]) -> float:
    """Returns the time that a script prints, or else that of the whole command."""
    began = time.perf_counter()
    printed = subprocess.check_output(command, env=os.environ | KEEP_MEMORY)
    return float(printed) if printed else time.perf_counter() - began


def main() -> None:
    scripts = {name: LOOP.format(side=side, line=line) for name, (side, line) in CASES.items()}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "script.py")
        for name, text in {"import numpy, with start-up": "import numpy", **scripts}.items():
            path.write_text(text)
            ratios = [
                seconds([*DISTRIBUTE, str(path)]) / seconds([sys.executable, str(path)])
                for _ in range(RUNS)
            ]
            print(f"{name:<30}{np.median(ratios):.2f}")


if __name__ == "__main__":
    main()
