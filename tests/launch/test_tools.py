"""run, bench, doctor and the profile."""

import json

import pytest

from launch.bench import cases
from launch.cli import main
from tests.support import OPENING, cli, line_with, mpirun, write_script

pytestmark = pytest.mark.job


def test_run_keeps_arguments_and_lines_and_returns_the_status(tmp_path):
    code = """
        import sys, parallel_device as par
        device = par.ParallelDevice()
        print(device.size, sys.argv[1:])
        for _ in range(20):
            print(str(device.process_index) * 30_000)
        device.process_index and sys.exit(7)
        device.shard([1])
    """
    arguments = ["a b", ":", "-n", "", "$HOME;*"]
    script = write_script(tmp_path, code)
    job = cli("run", "-n", 2, "--components=2", "--prefix", script, *arguments)
    lines = {f"[{rank}] {text}" for rank in "01" for text in (f"4 {arguments}", rank * 30_000)}
    assert job.status == 7 and set(job.out.splitlines()) == lines
    assert line_with(script, "sys.exit") in job.errors
    assert "--help" in cli("run", "-m", "json.tool", "-h").out


def test_bench_writes_a_table_json_and_a_plot(tmp_path):
    report, plot = tmp_path / "out.json", tmp_path / "out.PNG"
    flags = (
        "-b",
        "1k",
        "-e",
        "4K",
        "-f",
        4,
        "--iters",
        2,
        "--compare",
        "--json",
        report,
        "--plot",
        plot,
    )
    job = mpirun(3, "-m", "launch", "bench", "all", *flags)
    rows = json.loads(report.read_text())["results"]
    assert job.status == 0 and "\x1b" not in job.out and plot.read_bytes().startswith(b"\x89PNG")
    assert {row["collective"] for row in rows} == set(cases.SHAPES)
    assert all(row["lead"] > 0 and row["transport"] == "shm" and not row["wrong"] for row in rows)
    assert rows[0]["busbw_gbs"] == pytest.approx(1024 / rows[0]["time_us"] / 1000 * 4 / 3)


def test_bench_takes_every_dtype_and_op_and_counts_wrong_elements(monkeypatch, capsys):
    flags = [
        "bench",
        "reduce_scatter",
        "--threads",
        "-n",
        "3",
        "-b",
        "2K",
        "-e",
        "2K",
        "--iters",
        "1",
    ]
    assert main([*flags, "-d", "all", "-o", "all"]) == 0
    monkeypatch.setattr(cases.Case, "ours", lambda self: lambda: self.out)
    assert main(flags) == 1 and "510 FAILED" in capsys.readouterr().out
    assert main(["bench", "all", "-e", "900T"]) == 2 and "Lower -e" in capsys.readouterr().err


def test_doctor_works_with_and_without_mpi():
    assert "right on two ranks, over shm" in cli("doctor").out
    job = cli("doctor", environment={"MPI4PY_LIBMPI": "/no/such/libmpi.so"})
    assert job.status == 0 and "parallel-device[mpich]" in job.out and "over threads" in job.out


def test_the_profile_names_calls_and_the_slow_rank(tmp_path):
    code = "    import time\n    time.sleep(0.3 * device.process_index)\n"
    code += "    par.all_reduce(np.tanh(x).sum())  # HERE"
    script, trace = write_script(tmp_path, OPENING + code), tmp_path / "trace.json"
    job = mpirun(2, script, environment={"PARALLEL_DEVICE_PROFILE": str(trace)})
    events = json.loads(trace.read_text())["traceEvents"]
    for name in ("tanh", "all_reduce"):
        found = [event for event in events if event["name"] == name]
        assert [event["pid"] for event in found] == [0, 1]
        assert found[0]["args"]["line"] == line_with(script, "HERE") and found[0]["args"]["bytes"]
    assert "waited most for rank 1" in job.errors
