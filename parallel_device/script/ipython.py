"""`%load_ext parallel_device`: the later cells of IPython or Jupyter are a script."""

from collections.abc import Callable
from typing import Protocol

from collectives.backend import settings


class Events(Protocol):
    """IPython's register of callbacks."""

    def register(self, event: str, function: Callable[..., object]) -> None: ...
    def unregister(self, event: str, function: Callable[..., object]) -> None: ...


class Shell(Protocol):
    """What we use of an InteractiveShell."""

    events: Events


def _before_cell() -> None:
    """A kernel may run each cell in a new context, which has NumPy's own allocator again."""
    from parallel_device.script import hooks

    hooks.install(settings.threads_alone())
    hooks.start(settings.distribute_from())


def _after_cell() -> None:
    """A cell's warnings appear under that cell."""
    from parallel_device.script import _window

    _window.flush()


def load_ipython_extension(shell: Shell) -> None:
    try:
        _before_cell()
    except ImportError:  # it was installed without a compiler, so cells run as they are
        return
    shell.events.register("pre_execute", _before_cell)
    shell.events.register("post_execute", _after_cell)


def unload_ipython_extension(shell: Shell) -> None:
    try:
        from parallel_device.script import _window
    except ImportError:
        return
    shell.events.unregister("pre_execute", _before_cell)
    shell.events.unregister("post_execute", _after_cell)
    _window.stop()
