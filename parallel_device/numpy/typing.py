"""numpy.typing."""

from typing import TYPE_CHECKING

from parallel_device.numpy._wrappers import mirror as _mirror

if TYPE_CHECKING:
    from numpy.typing import *  # noqa: F403

_mirror("numpy.typing", globals())
