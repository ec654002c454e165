"""The collectives on tensors. Each is a joint op, so that layers see it like any other."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from collectives import MismatchError
from collectives.arrays import dtypes
from collectives.arrays.devices import CPU, on_gpu, to_host
from collectives.core.call import axis_in, bad_call, integer, make_call
from collectives.errors import name_ranks, user_line
from parallel_device.core import pytree
from parallel_device.core.base_device import BaseParallelDevice
from parallel_device.core.context import CURRENT, LOCAL_VIEW, Args
from parallel_device.core.dispatch import apply, device_of
from parallel_device.core.ops import Op, primitive
from parallel_device.core.tensor import WEAK, ParallelTensor, tensors_in
from parallel_device.spmd.bucketing import (
    all_reduce_rows,
    as_operand,
    like_operand,
    prepared_all_reduce,
)

ALL_REDUCE = Op(
    "all_reduce",
    all_reduce_rows,
    no_alias=True,
    ours=True,
    collective=True,
    prepare=prepared_all_reduce,
    varying=lambda leaves, op, groups, *_: groups is not None,
)


def _as_bytes(x: Any, settings: dict[str, Any]) -> Any:
    """Strings, dates and records move as bytes, along one more axis."""
    for name in ("axis", "concat_axis"):
        if name in settings:
            x = x if x.ndim else x[None]
            settings[name] = axis_in(settings[name], x.ndim, name)
    return dtypes.as_bytes(x).reshape(*x.shape, x.dtype.itemsize)


def _host_value(value: Any) -> Any:
    return to_host(value).tolist() if on_gpu(value) or isinstance(value, np.ndarray) else value


def _move_rows(device: BaseParallelDevice, rows: Sequence[Args]) -> list[Any]:
    """Each row is (x, kind, settings), with the settings of `make_call`."""
    calls, odd = [], None
    for rank, local, (x, kind, settings) in zip(device.local_ids, device.local_devices, rows):
        settings = {name: _host_value(value) for name, value in settings.items()}
        if settings.get("sizes") is not None:
            settings["sizes"] = tuple(settings["sizes"])
        local = CPU if settings.pop("on_host", False) else local
        try:
            if isinstance(x, np.ndarray | np.generic) and "op" not in settings and not local.gpu:
                if not dtypes.is_numeric(x.dtype) and not x.dtype.hasobject and x.dtype.itemsize:
                    odd = x.dtype
                    settings["note"] = f"{settings.get('note', '')} dtype {odd}".strip()
                    x = _as_bytes(np.asarray(x), settings)
            ignored = kind == "broadcast" and rank != settings["root"] and not on_gpu(x)
            x = np.asarray(x) if ignored else as_operand(x, local)
        except (TypeError, ValueError, OverflowError) as error:
            calls.append(bad_call(str(settings.get("name", kind)), error))
        else:
            calls.append(make_call(kind, rank, device.size, x, device=local, **settings))
    results = device.execute(calls)
    if odd is not None:
        results = [None if r is None else r.view(odd).reshape(r.shape[:-1]) for r in results]
    return [
        result if result is None or settings.get("name") == "replicate" else like_operand(result, x)
        for result, (x, _, settings) in zip(results, rows)
    ]


MOVE = Op(
    "collective",
    _move_rows,
    no_alias=True,
    ours=True,
    collective=True,
    keeps_shapes=False,
    varying=lambda x, kind, settings: (
        kind not in ("broadcast", "all_gather") or settings.get("groups") is not None
    ),
)


def move(device: Any, x: Any, kind: str, **settings: Any) -> Any:
    """One collective that moves the components of one leaf."""
    return apply(MOVE, (x, kind, settings), device=device)


@primitive(collective=True)
def _meet(device: BaseParallelDevice, rows: Sequence[Args]) -> list[None]:
    return device.execute([make_call("barrier", 0, 1, name=name, note=note) for name, note in rows])


def device_for(name: str, values: Any) -> tuple[BaseParallelDevice, bool]:
    """The device of a call, and whether it is one on plain arrays inside `device.run`."""
    local_view = LOCAL_VIEW.get()
    tensors = tensors_in(values)
    if local_view is not None and not any(tensor._device is local_view for tensor in tensors):
        return local_view, CURRENT.get() is not local_view
    if (device := device_of(tensors)) is None:
        raise RuntimeError(
            f"par.{name} needs a device: pass it a tensor, or call it inside "
            "`with ParallelDevice():` or `device.run`. For plain arrays, use collectives.world()."
        )
    return device, False


def plain_values(nest: Any) -> Any:
    """The tensors of a one-component device, as the arrays that they hold."""

    def unwrap(leaf: Any) -> Any:
        if type(leaf) is not ParallelTensor:
            return leaf
        return np.asarray(leaf._parts[0])[()] if type(leaf._parts[0]) in WEAK else leaf._parts[0]

    return pytree.map_nest(unwrap, nest)


def on_leaves(
    name: str, x: Any, act: Callable[[BaseParallelDevice, Any, str], Any], device: Any = None
) -> Any:
    """A collective for each leaf. `act` gets the device, the leaf, and a note on the nest."""
    leaves, structure = pytree.flatten(x)
    device, plain = (device, False) if device else device_for(name, leaves)
    note = "; ".join(structure.paths)
    if not leaves:
        apply(_meet, (name, note), device=device)
    result = structure.build([act(device, leaf, note) for leaf in leaves])
    return plain_values(result) if plain else result


def _moving(name: str, kind: str, x: Any, **settings: Any) -> Any:
    return on_leaves(
        name,
        x,
        lambda device, leaf, note: move(device, leaf, kind, name=name, note=note, **settings),
    )


def _listed(value: Any) -> Any:
    """`groups` or `pairs` may be an iterator, and is used more than once."""
    try:
        return [list(item) for item in value]
    except TypeError:
        return value


def all_reduce(x: Any, op: str = "sum", *, groups: Any = None) -> Any:
    """The sum, prod, min, max or mean over all devices, replicated; or within each of `groups`, a
    partition of the device ids, and then varying. A nest goes as one message for each dtype."""
    leaves, structure = pytree.flatten(x)
    device, plain = device_for("all_reduce", leaves)
    groups = groups if groups is None else _listed(groups)
    results = apply(ALL_REDUCE, (leaves, op, groups, structure.paths, ""), device=device)
    return plain_values(structure.build(results)) if plain else structure.build(results)


def all_gather(x: Any, axis: int = 0, *, groups: Any = None) -> Any:
    """All devices' components, concatenated. Lengths may differ; 0-d values stack."""
    return _moving("all_gather", "all_gather", x, axis=axis, groups=_listed(groups))


def reduce_scatter(x: Any, op: str = "sum", axis: int = 0, *, groups: Any = None) -> Any:
    """Each device's piece of `np.array_split` of the all-reduce."""
    return _moving("reduce_scatter", "reduce_scatter", x, op=op, axis=axis, groups=_listed(groups))


def broadcast(x: Any, root: int = 0) -> Any:
    """Device `root`'s value, replicated."""
    return _moving("broadcast", "broadcast", x, root=root)


def all_to_all(x: Any, split_axis: int = 0, concat_axis: int = 0) -> Any:
    """Every device splits its component, and device i concatenates all the pieces number i."""
    return _moving("all_to_all", "all_to_all", x, axis=split_axis, concat_axis=concat_axis)


def permute(x: Any, pairs: Any) -> Any:
    """For each (source, dest), the source's value on dest; zeros where nothing comes."""
    return _moving("permute", "permute", x, pairs=_listed(pairs))


def shift(x: Any, offset: int = 1, *, wrap: bool = True) -> Any:
    """Device i's value goes to i + offset. Without `wrap`, zeros come in at the end."""

    def act(device: BaseParallelDevice, leaf: Any, note: str) -> Any:
        size = device.size
        try:
            step = integer(offset, "offset")
        except TypeError as error:
            device.execute([bad_call("shift", error)] * device.count)
        pairs = [(i, (i + step) % size) for i in range(size) if wrap or 0 <= i + step < size]
        return move(device, leaf, "permute", name="shift", note=note, pairs=pairs)

    return on_leaves("shift", x, act)


def barrier() -> None:
    """Return once every device has come here."""
    apply(_meet, ("barrier", ""), device=device_for("barrier", ())[0])


@primitive(collective=True)
def _compare_bits(device: BaseParallelDevice, rows: Sequence[Args]) -> list[None]:
    prints = []
    for x, _, _ in rows:
        array = np.asarray(to_host(x))
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        data = (
            repr(array.tolist()).encode() if array.dtype.char in "OgG" else dtypes.as_bytes(array)
        )
        digest = hashlib.blake2b(data, digest_size=12).hexdigest()  # type: ignore[arg-type]
        prints.append([f"{array.dtype} of shape {array.shape}", digest])
    everyone = share(device, "assert_replicated", prints, rows[0][2])
    if others := [rank for rank, theirs in enumerate(everyone) if theirs != everyone[0]]:
        forms = everyone[others[0]][0], everyone[0][0]
        detail = "other values" if forms[0] == forms[1] else f"{forms[0]}, not {forms[1]}"
        raise MismatchError(
            f"assert_replicated at {user_line()}: x{rows[0][1]} on {name_ranks(others)} differs "
            f"from rank 0's, with {detail}. Make it the same with device.replicate."
        )
    return [None] * len(rows)


def share(
    device: BaseParallelDevice, name: str, values: Sequence[Any], note: str = ""
) -> list[Any]:
    """Every device's value, from the local ones'. JSON must be able to hold them."""
    return device.execute([make_call("share", 0, 1, v, name=name, note=note) for v in values])[0]


def assert_replicated(x: Any) -> None:
    """Raise MismatchError on every device unless all hold the same bits."""
    leaves, structure = pytree.flatten(x)
    device, _ = device_for("assert_replicated", leaves)
    for leaf, path in zip(leaves, structure.paths):
        apply(_compare_bits, (leaf, path, "; ".join(structure.paths)), device=device)
