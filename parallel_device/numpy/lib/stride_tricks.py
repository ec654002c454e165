"""numpy.lib.stride_tricks, on the current device."""

from typing import TYPE_CHECKING

from parallel_device.numpy._wrappers import wrap_module as _wrap_module

if TYPE_CHECKING:
    from numpy.lib.stride_tricks import *  # noqa: F403

_wrap_module("numpy.lib.stride_tricks", globals())
