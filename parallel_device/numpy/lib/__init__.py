"""numpy.lib, on the current device."""

from typing import TYPE_CHECKING

from parallel_device.numpy._wrappers import wrap_module as _wrap_module
from parallel_device.numpy.lib import stride_tricks as stride_tricks

if TYPE_CHECKING:
    from numpy.lib import *  # type: ignore[no-redef]  # noqa: F403

_wrap_module("numpy.lib", globals())
