"""The C extension, or None where the package was installed without a C compiler."""

try:
    from parallel_device.core import _dispatch as native
except ImportError:
    native = None  # type: ignore[assignment]

__all__ = ["native"]
