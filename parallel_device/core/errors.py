"""The error for a varying tensor that is used as one value."""


class VaryingError(TypeError):
    """One value was needed, and the devices may each hold another."""

    __module__ = "parallel_device"


def varying_error(how: str) -> VaryingError:
    return VaryingError(
        f"{how} needs one value, but this tensor varies across devices. Combine the devices' "
        "values with par.all_reduce or device.unshard, take the local ones with device.unpack, or "
        "put code that depends on a device's own data in device.run. For one whole array, on which "
        "every op gives NumPy's result, use device.distribute in place of device.shard."
    )
