"""The package as a new user gets it."""

import sys

import pytest

from tests.support import ROOT, run, write_script

pytestmark = pytest.mark.job

PROGRAM = """
    import collectives, parallel_device as par
    with par.ParallelDevice(2) as device:
        print(int(par.all_reduce(device.device_ids)), collectives.world().transport)
"""


def test_a_users_collectives_py_is_named(tmp_path):
    (tmp_path / "collectives.py").write_text("")
    job = run([sys.executable, write_script(tmp_path, PROGRAM)])
    assert f"{tmp_path / 'collectives.py'} shadows" in job.errors


def test_without_cupy_the_extras_are_named():
    code = "import sys, parallel_device as par; sys.modules['cupy'] = None; "
    code += "par.ParallelDevice(['cuda:0'])"
    assert "parallel-device[cuda13]" in run([sys.executable, "-c", code]).errors


@pytest.mark.long
@pytest.mark.deadline(900)
@pytest.mark.parametrize("source", ["wheel", "sdist without a compiler", "git"])
def test_installed_outside_the_checkout(tmp_path, source):
    def call(*command, **environment):
        job = run(command, {"PYTHONPATH": "", **environment}, seconds=600, cwd=tmp_path)
        assert job.status == 0, job.errors
        return job.out

    package, programs = f"git+{ROOT.as_uri()}", tmp_path / "venv/bin"
    if source != "git":
        call(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        package = next(tmp_path.glob("*.whl" if source == "wheel" else "*.tar.gz"))
    call(sys.executable, "-m", "venv", "venv")
    compiler = {"CC": "/no/such/compiler"} if "compiler" in source else {}
    call(programs / "pip", "install", "--no-cache-dir", package, **compiler)
    script, launch = write_script(tmp_path, PROGRAM), (programs / "parallel-device", "run", "-n", 2)
    assert call(programs / "python", script) == "1 threads\n"
    no_mpi = {"MPI4PY_LIBMPI": "/no/such/libmpi.so"}
    assert "parallel-device[mpich]" in run([*launch, script], no_mpi, cwd=tmp_path).errors
    call(programs / "pip", "install", "mpich")
    assert call(*launch, script) == f"6 {'mpi' if compiler else 'shm'}\n" * 2


@pytest.mark.long
@pytest.mark.deadline(900)
def test_debians_own_mpi_libraries(tmp_path):
    """`make test-long` installs them."""
    programs, script = tmp_path / "venv/bin", write_script(tmp_path, PROGRAM)
    assert run([sys.executable, "-m", "venv", tmp_path / "venv"]).status == 0
    assert run([programs / "pip", "install", f"git+{ROOT.as_uri()}"], seconds=600).status == 0
    for library, vendor in (("libmpi.so.40", "Open MPI"), ("libmpich.so.12", "MPICH")):
        system = {"MPI4PY_LIBMPI": library, "PATH": "/usr/bin:/bin", "PYTHONPATH": ""}
        job = run([programs / "parallel-device", "run", "-n", 2, script], system, cwd=tmp_path)
        assert (job.status, job.out) == (0, "6 shm\n" * 2), job
        job = run([programs / "parallel-device", "doctor"], system, cwd=tmp_path)
        assert job.status == 0 and vendor in job.out, job
