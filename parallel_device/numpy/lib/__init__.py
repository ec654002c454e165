"""numpy.lib, on the current device."""

from typing import TYPE_CHECKING

from parallel_device.numpy._wrappers import mirror as _mirror
from parallel_device.numpy.lib import stride_tricks as stride_tricks

if TYPE_CHECKING:
    from numpy.lib import *  # type: ignore[no-redef]  # noqa: F403

_mirror("numpy.lib", globals())
