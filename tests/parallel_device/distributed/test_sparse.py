"""A DistributedSparseArray gives SciPy's results."""

import copy
import pickle

import numpy as np
import pytest
from scipy import sparse

import parallel_device as par
from parallel_device.distributed import passing
from tests.parallel_device.distributed.layouts import LAYOUTS, assert_matches
from tests.support import ROOT, Runs, assert_same, values


def matrix(shape=(11, 7), dtype=float, seed=0):
    """It has empty rows and columns."""
    dense = values(seed, shape, dtype) * (values(seed + 1, shape) > 0.2)
    dense[1:4], dense[:, 2:3] = 0, 0
    return sparse.csr_array(dense.astype(dtype))


def assert_equal(ours, theirs):
    assert type(ours) is par.DistributedSparseArray
    whole = ours.tocsr()
    assert (ours.shape, ours.dtype, ours.nnz) == (theirs.shape, theirs.dtype, whole.nnz)
    assert type(whole) is sparse.csr_array and whole.has_canonical_format
    assert_same(whole.toarray(), theirs.toarray())


def assembled(device, a):
    """The first device has one row, and the second none."""
    edges = [*[0, 1, 1, 4][: device.size], a.shape[0]]
    return device.assemble([a[edges[i] : edges[i + 1]].tocoo() for i in device.local_ids])


@pytest.mark.parametrize("shape", [(11, 7), (9, 9), (2, 12), (0, 3), (5, 0)])
def test_products_and_reductions(device, shape):
    a = matrix(shape)
    for ours in (device.distribute(a), *[assembled(device, a) for _ in range(shape[0] > 4)]):
        for A, S in ((ours, a), (ours.T, a.T)):
            assert_equal(A, S)
            x, w = values(2, S.shape[1]), values(3, (3, S.shape[0]))
            assert type(A @ x) is par.DistributedArray
            assert_matches(A @ device.distribute(x), S @ x)
            assert_matches(w @ A, w @ S)
            assert_matches(device.replicate(w[0]) @ A, w[0] @ S)
            for axis in (None, 0, -1):
                assert_matches(A.sum(axis), S.sum(axis))
            for k in (0, 2, -3, 20):
                assert_matches(A.diagonal(k), S.toarray().diagonal(k))


def test_an_operand_in_any_layout(device):
    a, x = matrix(), values(2, (7, 3))
    A = device.distribute(a)
    for lay_out in LAYOUTS.values():
        assert_matches(A @ lay_out(device, x), a @ x)
    assert_matches(A @ x[:, 0].tolist(), a @ x[:, 0])


@pytest.mark.parametrize("kinds", ["? ?", "i1 i1", "u1 f4", "f4 f8", "c16 f4", "f4 c8", "f8 >f8"])
def test_dtypes_are_scipys(device, kinds):
    own, other = kinds.split()
    a, x = matrix(dtype=own), values(2, 7, other)
    A = device.distribute(a)
    assert_matches(A @ device.distribute(x), a @ x.astype(x.dtype.type))
    assert_matches(A.sum(0), a.sum(0))
    assert_equal(A * 2, a * 2)
    assert_equal(A + A, a + a)


def test_any_format_with_duplicates_and_unsorted_indices(device):
    data, columns = np.arange(1.0, 8), np.array([4, 0, 4, 2, 1, 1, 3], np.int64)
    messy = sparse.csr_array((data, columns, np.array([0, 3, 3, 7], np.int64)), shape=(3, 6))
    dense = messy.toarray()
    assert_equal(device.distribute(messy), sparse.csr_array(dense))
    assert messy.indices.tolist() == columns.tolist() and messy.nnz == 7
    for name in "coo csc lil dok dia bsr".split():
        for kind in (sparse.csr_array, sparse.csr_matrix):
            A = device.distribute({"a": kind(messy.copy()).asformat(name), "b": dense})["a"]
            assert_same(A.tocsr().toarray(), dense)
    A = device.distribute(tidy := sparse.csr_array(dense))
    tidy.data[:] = 0
    assert A.sum() == dense.sum()


@pytest.mark.parametrize(
    "data", [np.ones(3, bool), np.array([200, 100, 1], "u1"), np.array([2**62, 2**62, 1])]
)
def test_duplicates_whose_sum_overflows_are_refused(device, data):
    coo = sparse.coo_array((data, ([0, 0, 1], [1, 1, 2])), shape=(2, 3))
    csr, x = sparse.csr_array((data, [1, 1, 2], [0, 2, 3]), shape=(2, 3)), np.array([1.0, 10, 100])
    for given in (coo, csr):
        with pytest.raises(ValueError, match="wider dtype.*sum_duplicates"):
            device.distribute(given)
    wider = sparse.coo_array((data.astype(float), (coo.row, coo.col)), shape=(2, 3))
    assert (device.distribute(wider) @ x).tolist() == (coo @ x).tolist()
    coo.sum_duplicates()
    assert (device.distribute(coo) @ x).tolist() == (coo @ x).tolist()


def test_arithmetic(device):
    a, b = matrix((9, 9)), matrix((9, 9), "f4", 5)
    A, B = device.distribute(a), assembled(device, b)
    assert_equal(2.0 * A - B.T / 3, 2.0 * a - b.T / 3)
    assert_equal(-(A.T + B) * np.float32(2), -(a.T + b) * np.float32(2))
    assert_equal(b - A * device.replicate(np.float64(3)), b - a * 3)
    assert_equal(sum([B, A.T.T, b.tocsc()]), b + a + b)
    assert_equal(copy.deepcopy(A), a)


@pytest.mark.parametrize(
    "code",
    "A * x; A * A; A @ A; A + 1; A[0]; A ** 2; A == A; np.asarray(A); np.dot(A, x); A.toarray(); "
    "bool(A); pickle.dumps(A); a @ A; A @ np.ones((9, 2, 2)); x * A; list(A)".split("; "),
)
def test_what_it_lacks_names_tocsr(code):
    A = par.ParallelDevice(2).distribute(a := matrix((9, 9)))
    with pytest.raises((TypeError, AttributeError), match=r"\.tocsr\(\)"):
        eval(code, {"A": A, "a": a, "x": np.ones(9), "np": np, "pickle": pickle})


def test_bad_input_is_refused_by_all(device):
    a = matrix()
    A, is_last = device.distribute(a), device.local_ids[-1] == device.size - 1
    with pytest.raises(ValueError, match="can't multiply"):
        A @ np.ones(11)
    with pytest.raises(TypeError, match="varying"):
        A @ device.pack([np.ones(7)] * device.count)
    with pytest.raises(ValueError, match="blocks of rows"):
        device.distribute(a, 1)
    with pytest.raises(ValueError, match="for each of"):
        device.assemble([a] * (device.count + is_last))
    broken = a.copy()
    broken.indices[0] = 7 * is_last
    with pytest.raises(ValueError, match="don't fit"):
        device.assemble([broken] * device.count)
    if device.size > 1:
        with pytest.raises(ValueError, match="all the matrix's columns"):
            device.assemble([a[:, : 7 - i] for i in device.local_ids])
    assert_equal(A, a)


@pytest.mark.host_only
def test_processes_with_other_matrices_get_a_mismatch(ranks):
    def work(comm):
        device, is_last = par.ParallelDevice(1, comm=comm), comm.rank == comm.size - 1
        A, x = device.distribute(matrix((9, 9))), np.ones(9)
        for call in (
            lambda: device.distribute(matrix() * (1 + is_last)),
            lambda: ((A * (1 + is_last)) @ x).sum(),
            lambda: ((A.T if is_last else A) @ x).sum(),
        )[: 3 * (comm.size > 1)]:
            with pytest.raises(par.MismatchError):
                call()
        assert_equal(A, matrix((9, 9)))

    ranks(work)


@pytest.mark.parametrize("dtype", [float, complex])
def test_gradients_by_x(device, dtype):
    a, x = matrix(dtype=dtype), values(2, (7, 2), dtype)

    def derivatives(A, x):
        def loss(x):
            return (abs(np.sin(A @ x).T @ A) ** 2).sum()

        second = par.grad(lambda x: abs(par.grad(loss)(x)).sum())(x)
        return par.grad(loss)(x), par.jvp(loss, (x,), (x,))[1], second

    A, expected = device.distribute(a), derivatives(a.toarray(), x)
    for own in (LAYOUTS["copies"](device, x), device.replicate(x)):
        for ours, theirs in zip(derivatives(A, own), expected):
            np.testing.assert_allclose(np.asarray(ours), theirs, 1e-9, 1e-9)
    with pytest.raises(TypeError, match="gradient"):
        par.grad(lambda c: ((A * c) @ x.real).real.sum())(device.replicate(np.float64(2)))


@pytest.mark.filterwarnings("error:par.function")
def test_replays_follow_the_matrix_and_the_vector(device):
    runs = Runs()

    def step(A, x):
        runs.note()
        return (A * 0.5).T @ (A @ x) + x * A.sum(), A.diagonal()

    traced = par.function(step)
    for a in (matrix((9, 9)), matrix((9, 9), seed=4)):
        A = device.distribute(a)
        for seed in range(3):
            y, diagonal = traced(A, device.distribute(x := values(seed, 9)))
            assert_matches((y, diagonal), (0.5 * a.T @ (a @ x) + x * a.sum(), a.diagonal()))
            diagonal[...] = 0
            str(traced)
    assert len(runs) == 2


@pytest.mark.host_only
def test_a_product_waits_only_for_neighbours_and_computes_meanwhile(ranks):
    a, x = sparse.diags_array([1.0, -2, 3], offsets=[-1, 0, 1], shape=(20, 20)), values(0, 20)

    def work(comm):
        A = par.ParallelDevice(1, comm=comm, timeout=30).distribute(a)
        if comm.rank == 2:
            comm.recv(0)
        y = A @ x
        if comm.rank == 0 and comm.size > 2:
            comm.send(0, 2)
        assert_matches(y, a @ x)

    ranks(work)


def test_a_device_receives_only_the_entries_that_its_rows_name(monkeypatch):
    a, usual = sparse.random_array((2048, 2048), density=0.002, rng=0, format="csr"), passing.carry

    def most_received(count):
        A, received = par.ParallelDevice(count).distribute(a), np.zeros(count, int)

        def counting(device, note, sends, receives, *rest):
            for _, dest, array in receives:
                received[dest] += array.size
            usual(device, note, sends, receives, *rest)

        with monkeypatch.context() as patch:
            patch.setattr(passing, "carry", counting)
            y = A @ np.arange(2048.0)
        assert_matches(y, a @ np.arange(2048.0))
        for rows, size in zip(np.array_split(np.arange(2048), count), received):
            assert size == len(np.setdiff1d(a[rows].indices, rows))
        return received.max()

    assert most_received(4) > 2 * most_received(16) > 4 * most_received(64)


def test_checkpoints_load_on_any_number_of_devices(device, shared_folder):
    a, b = matrix(), matrix((2, 5), "i2")
    A = assembled(device, a)
    par.save(shared_folder, {"a": A, "t": A.T, "b": device.distribute(b), "none": A - A})
    others = [par.ParallelDevice(count) for count in (1, 5)]
    for own in (device, *others):
        found = own.load(shared_folder)
        for name, expected in {"a": a, "t": a.T, "b": b, "none": a - a}.items():
            assert_equal(found[name], expected)
        assert_matches(found["a"] @ np.arange(7.0), a @ np.arange(7.0))
    like = dict.fromkeys(found) | {"a": device.distribute(a)}
    assert (device.load(shared_folder, like=like)["a"] @ np.ones(7)).slices == like["a"].sum(
        1
    ).slices
    for wrong, text in ((A.T, "has shape"), (np.ones((11, 7)), "only one is a sparse")):
        with pytest.raises(ValueError, match=text):
            device.load(shared_folder, like=like | {"a": wrong})


def test_the_sample_of_format_3_opens(device):
    found = device.load(ROOT / "tests/data/checkpoint-v3")
    assert_equal(found["a"], matrix())
    assert_equal(found["transposed"], matrix().T * 2)
    assert_matches(found["x"], values(2, 7))
    assert found["step"] == 4
