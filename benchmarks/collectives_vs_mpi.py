"""Our lead over raw mpi4py on two ranks, against several MPIs, as a Markdown table.

python benchmarks/collectives_vs_mpi.py ENVIRONMENT... [--plot FILE]

Each environment is a virtual one with parallel-device and one MPI. In each, ours and the raw call
are alternated inside one job. The lead at a size is the smallest of those over the MPIs.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from launch.bench.report import size_text

SIZES = [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20]
COLLECTIVES = {
    "all_reduce": [*SIZES, 128 << 20],
    **dict.fromkeys(("reduce_scatter", "all_gather", "broadcast", "all_to_all", "sendrecv"), SIZES),
    **dict.fromkeys(("reduce", "gather", "scatter"), SIZES),
}


def measure(environment: str, size: int) -> tuple[str, list[dict[str, Any]]]:
    names = ",".join(name for name, sizes in COLLECTIVES.items() if size in sizes)
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        flags = ["-n", "2", "-b", str(size), "-e", str(size), "--compare", "--json", file.name]
        command = [f"{environment}/bin/parallel-device", "bench", names, *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        report = json.loads(Path(file.name).read_text())
    return report["machine"]["mpi"], report["results"]


def plot(path: str, rows: dict[tuple[str, int], dict[str, Any]]) -> None:
    from matplotlib.figure import Figure

    figure, sizes = Figure(figsize=(7, 3.6), layout="constrained"), COLLECTIVES["all_reduce"]
    axes = figure.subplots()
    for mpi in rows["all_reduce", 8]:
        axes.plot([rows["all_reduce", size][mpi]["lead"] for size in sizes], "o-", label=mpi)
    axes.axhline(1, color="grey", linestyle=":", label="equal speed")
    axes.set_xticks(range(len(sizes)), map(size_text, sizes))
    axes.set(ylim=0, ylabel="times faster than raw mpi4py", title="all_reduce, two ranks, float32")
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("environments", nargs="+")
    parser.add_argument("--plot")
    options, sizes = parser.parse_args(), COLLECTIVES["all_reduce"]
    rows: dict[tuple[str, int], dict[str, Any]] = {}
    for size in sizes:
        for environment in options.environments:
            mpi, results = measure(environment, size)
            for row in results:
                rows.setdefault((row["collective"], size), {})[mpi] = row
    print(f"| collective | {' | '.join(map(size_text, sizes))} | geometric mean |")
    print("|---" * (len(sizes) + 2) + "|")
    for name, own in COLLECTIVES.items():
        leads = [min(row["lead"] for row in rows[name, size].values()) for size in own]
        cells = [f"{lead:.2f}" for lead in leads] + [""] * (len(sizes) - len(own))
        print(f"| `{name}` | {' | '.join(cells)} | **{statistics.geometric_mean(leads):.2f}** |")
    times = [statistics.median(r["time_us"] for r in rows["all_reduce", s].values()) for s in sizes]
    print("\nall_reduce's own time in us:", ", ".join(f"{time:.3g}" for time in times))
    if options.plot:
        plot(options.plot, rows)


if __name__ == "__main__":
    main()
