"""numpy.typing."""

from typing import TYPE_CHECKING

from parallel_device.numpy._wrappers import wrap_module as _wrap_module

if TYPE_CHECKING:
    from numpy.typing import *  # noqa: F403

_wrap_module("numpy.typing", globals())
