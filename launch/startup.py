"""Starts a script under `--distribute`.

Python itself runs the script, so its `__file__`, `sys.path`, tracebacks and exit status are
Python's own. We come in as `sitecustomize`, remove every trace of that, and wait for the script to
import NumPy; a controller joins its workers at once instead. This file is on the way of every such
start, and so imports almost nothing.
"""

import importlib
import importlib.util
import os
import sys
from types import ModuleType

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable

# It holds the `Start`, "1" or "0" for `--report`, the job's folder, and the user's PYTHONPATH if
# there was one.
HANDOVER = "_PARALLEL_DEVICE_SCRIPT"
SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
# After each call OpenBLAS's threads spin for 2 to this power cycles, by default 25 ms, on the cores
# that our loops need. This is a fifth of a millisecond.
QUIET_BLAS = {"OPENBLAS_THREAD_TIMEOUT": "19"}
OURS = {"collectives", "parallel_device"}


class Start:
    """What a script has. These are no enum, whose import would take a millisecond or two."""

    ALONE = "one process on CPUs"
    DEVICE = "components, GPUs or a profile"
    CONTROLLER = "workers"


def encode(words: list[str]) -> str:
    """Any words as one. Launchers would take some as their own, as `:` starts another program."""
    return b"\0".join(map(os.fsencode, words)).hex()


def decode(word: str) -> list[str]:
    return [*map(os.fsdecode, bytes.fromhex(word).split(b"\0"))]


def import_alone(name: str) -> ModuleType:
    """Import a module of ours without its top package's `__init__`, which takes a quarter of a
    second. A later import of that package runs it as usual."""
    top = name.partition(".")[0]
    if top in sys.modules or not (spec := importlib.util.find_spec(top)):
        return importlib.import_module(name)
    sys.modules[top] = importlib.util.module_from_spec(spec)
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules[top]


def execute(program: list[str], start: str, reports: bool, folder: str) -> None:
    """Become `python` with these arguments."""
    path = os.environ.get("PYTHONPATH")
    ours = {
        HANDOVER: encode([start, f"{reports:d}", folder, *([] if path is None else [path])]),
        "PYTHONPATH": os.pathsep.join(filter(None, (SITE, path))),
    }
    ends_options = ["--"] * (program[0] != "-m")
    os.execve(sys.executable, [sys.executable, *ends_options, *program], os.environ | ours)


def _forget(packages: set[str]) -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


def hook_numpy(start: str, reports: bool, folder: str = "") -> None:
    """From now on, the script's large arrays are ours."""
    if start == Start.ALONE:
        settings = import_alone("collectives.settings")
        hooks = import_alone("parallel_device.script.hooks")
        hooks.install(settings.threads_alone(), reports)
        return hooks.start(settings.distribute_from())
    from launch import folder as job_folder
    from launch import witness

    tell_witness = witness.start(0) if start == Start.CONTROLLER else lambda: None

    def say_goodbye() -> None:
        job_folder.report(folder, 0, "status", 0)  # the launcher has the true one
        tell_witness()

    try:
        from parallel_device.script.control.job import control
    except ImportError:
        say_goodbye()
        raise
    control(reports, say_goodbye)


def _apart_from_script(
    folders: list[str], libraries: list[str], work: "Callable[[], None]"
) -> None:
    """A script may have modules of its own with the names of some that we import, such as
    `random.py`. We don't get those, and it doesn't get ours."""
    own = [folder or "." for folder in folders if folder not in libraries]
    files = {name for folder in filter(os.path.isdir, own) for name in os.listdir(folder)}
    hiding = {name.removesuffix(".py") for name in files} & (sys.stdlib_module_names | OURS)
    imported = {name: getattr(sys.modules.get(name), "__file__", None) or "" for name in hiding}
    hiding -= {name for name, file in imported.items() if file.startswith(tuple(libraries))}
    hiding -= {name for name, file in imported.items() if name in sys.modules and not file}
    path, its_own = sys.path, _forget(hiding | {"launch"})
    sys.path = libraries
    try:
        work()
    except ImportError:  # it was installed without a compiler, so the script runs as it is
        pass
    finally:
        sys.path = path
        _forget(hiding - {"parallel_device"} | {"launch"})
        sys.modules.update(its_own)


def prepare() -> None:
    """In the script's Python, before the script's folder is on `sys.path`."""
    start, reports, folder, *path = decode(os.environ.pop(HANDOVER))
    del os.environ["PYTHONPATH"]
    os.environ.update({"PYTHONPATH": path[0]} if path else {})
    sys.path.remove(SITE)
    sys.path_importer_cache.pop(SITE, None)
    libraries, imports = list(sys.path), import_alone("parallel_device.script.imports")
    _forget({"launch"})

    def work() -> None:
        hook_numpy(start, reports == "1", folder)

    if start != Start.CONTROLLER:
        return imports.when_imported(
            "numpy", lambda _: _apart_from_script(sys.path, libraries, work), **QUIET_BLAS
        )
    imports.when_imported("numpy", lambda _: None, **QUIET_BLAS)
    home = "" if sys.argv[0] == "-m" else os.path.dirname(os.path.realpath(sys.argv[0]))
    try:
        _apart_from_script([home], libraries, work)
    except BaseException:  # `site` would only print it, and run the script without its workers
        sys.excepthook(*sys.exc_info())
        os._exit(1)
