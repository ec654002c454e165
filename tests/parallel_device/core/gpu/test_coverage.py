"""Every function and ufunc that NumPy lets us override gives NumPy's results on a GPU."""

import io
import warnings

import numpy as np
import pytest

import parallel_device as par
from collectives.arrays.devices import gpu_count
from tests.parallel_device.numpy.test_coverage import calls_of, operands, overridable
from tests.support import assert_same

cupy = pytest.importorskip("cupy")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not gpu_count(), reason="there is no GPU")]

# NumPy passes these on only with `like=`.
HOSTS = "asarray asanyarray ascontiguousarray asfortranarray require frombuffer".split()
IN_ANY_ORDER = ("partition", "argpartition", "unique_values")
UP_TO_SIGNS = ("svd", "qr", "eigh", "eig", "eigvals", "roots")


def numeric_operands(dtype):
    numbers = {name: x for name, x in operands(0).items() if x.dtype.kind in "bif"}
    scale = 1 if np.dtype(dtype).kind in "fcV" else 5
    return {k: (x * scale).astype(dtype) if x.dtype == float else x for k, x in numbers.items()}


def assert_agree(ours, theirs, name):
    if isinstance(theirs, tuple | list):
        for a, b in zip(ours, theirs, strict=True):
            assert_agree(a, b, name)
    elif isinstance(theirs, np.ndarray | np.generic):
        found = np.asarray(ours)
        if name in IN_ANY_ORDER + UP_TO_SIGNS:
            found, theirs = (np.sort(abs(x), None) for x in (found, theirs))
        assert_same(found, theirs)
    else:
        assert ours == theirs


def difference(device, function, dtype, most_calls):
    """The first call that doesn't give NumPy's values, writes and views, and how; or None."""
    name, made = function.__name__, 0
    for code in calls_of(name):
        theirs = numeric_operands(dtype)
        if name == "searchsorted" and "(i" in code:  # which isn't sorted
            continue
        try:
            expected = eval(code, {**theirs, "f": function, "np": np, "file": io.BytesIO()})
        except Exception:
            continue
        names = [*theirs.keys() & set(compile(code, "", "eval").co_names)]
        ours = {name: device.replicate(numeric_operands(dtype)[name]) for name in names}
        try:
            result = eval(code, {**ours, "f": function, "np": np, "file": io.BytesIO()})
            if not name.startswith("empty") and not isinstance(expected, str):
                assert_agree(result, expected, name)
            assert_agree([*ours.values()], [theirs[each] for each in names], name)
            for each in names if type(expected) is np.ndarray and expected.size else ():
                is_view = np.shares_memory(expected, theirs[each])
                found = bool(np.may_share_memory(result, ours[each]))
                assert found == is_view or not (found or result.flags.writeable), "is it a view?"
        except Exception as error:
            return f"{code}: {type(error).__name__} {' '.join(str(error).split())[:150]}"
        if (made := made + 1) == most_calls:
            break
    return None


@pytest.mark.deadline(3000)
@pytest.mark.parametrize("dtype", ["f8", "f4", "c16"])
def test_all_of_numpy(dtype):
    with par.ParallelDevice(["cuda:0"]) as device, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = {
            f"{getattr(f, '__module__', '')}.{f.__name__}": difference(device, f, dtype, 4)
            for f in overridable()
            if "recfunctions" not in str(getattr(f, "__module__", "")) and f.__name__ not in HOSTS
        }
    wrong = sorted(f"{name}: {how}" for name, how in found.items() if how)
    assert not wrong, "\n".join(wrong)
