"""numpy.testing. An assertion on tensors holds on each component."""

from typing import TYPE_CHECKING

from parallel_device.numpy._wrappers import wrap_module as _wrap_module

if TYPE_CHECKING:
    from numpy.testing import *  # noqa: F403

_wrap_module("numpy.testing", globals())
