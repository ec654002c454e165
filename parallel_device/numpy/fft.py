"""numpy.fft, on the current device."""

from typing import TYPE_CHECKING

from parallel_device.numpy._wrappers import mirror as _mirror

if TYPE_CHECKING:
    from numpy.fft import *  # noqa: F403

_mirror("numpy.fft", globals())
