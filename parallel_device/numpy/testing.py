"""numpy.testing. An assertion on tensors holds on each component."""

from typing import TYPE_CHECKING

from parallel_device.numpy._wrappers import mirror as _mirror

if TYPE_CHECKING:
    from numpy.testing import *  # noqa: F403

_mirror("numpy.testing", globals())
