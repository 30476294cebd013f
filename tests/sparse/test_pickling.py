import io
import multiprocessing
import os
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest

import plait
from tests.helpers import SMALL, host, listed, refused, run_python
from tests.sparse.entries.helpers import ALL_DTYPES

# Every later release must read these. Never write them anew.
VERSION_1 = Path(__file__).with_name("stored") / "matrices_version_1.pickle"
VERSION_2 = VERSION_1.with_name("batch_version_2.pickle")


def again(a, protocol=None):
    return pickle.loads(pickle.dumps(a, protocol))


def test_version_1_still_opens_whole():
    with pytest.warns(RuntimeWarning, match="pickled on cuda:7 is loaded on the CPU") as caught:
        stored = pickle.loads(VERSION_1.read_bytes())
    assert len(caught) == 1
    for dtype in ALL_DTYPES:
        expected = SMALL * (1 - 2j if "complex" in dtype else 1)
        assert (stored[dtype].dtype.name, stored[dtype].to_scipy().toarray().tolist()) == (dtype, expected.tolist())
    assert listed(stored["from a GPU"].toarray()) == SMALL.tolist()
    assert (stored["wide"].shape, listed(stored["wide"].indices)) == ((1, 2**40), [2**39])
    assert (stored["empty"].shape, stored["empty"].nnz) == ((0, 3), 0)
    assert listed(stored["vector"].toarray()) == [4, 0, 5]
    assert listed(stored["assembled"].values) == [2, 4]
    stored["assembled"].assemble([10, 20, 30])
    assert listed(stored["assembled"].values) == [20, 40]


def test_version_2_still_opens_whole():
    batch = pickle.loads(VERSION_2.read_bytes())
    assert (batch.dtype, listed(batch.toarray())) == (np.float32, [[[2, 0], [0, 4]], [[5, 0], [0, 10]]])
    assert listed(batch.with_values(np.array([10.0, 20, 30]), order="source").values) == [20, 40]


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_every_bit_comes_back_on_its_device(place, dtype):
    values = np.array([0.0, -0.0, np.nan, np.inf, 1e-40, 1 / 3])
    a = plait.SparseMatrix.from_csr([0, 6, 6], range(6), values, (2, 7), dtype=dtype, device=place.device)
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        found = again(a, protocol)
        assert (found.shape, found.dtype, found.device, listed(found.indptr)) == (a.shape, a.dtype, a.device, [0, 6, 6])
        assert host(found.values).tobytes() == host(a.values).tobytes()


def test_it_names_nothing_internal():
    names = [
        argument
        for code, argument, _ in pickletools.genops(pickle.dumps(plait.matrix(SMALL, dtype="bfloat16").T, 3))
        if code.name == "GLOBAL"
    ]
    assert names == ["plait unpickle_matrix"]


def test_views_and_arrays_of_others_are_stored_as_copies(place):
    weights = place.array([1.0, 9, 2, 9, 3, 9, 4, 9, 5])[::2]
    found = again((2j * place.matrix(SMALL).with_values(weights)).triangle("lower").H)
    assert listed(found.toarray()) == np.triu(-2j * SMALL.T).tolist()
    found.set_values(np.ones(4))


def test_the_order_of_assembly_is_kept(place):
    a = again(plait.SparseMatrix.from_coo([1, 0, 1], [1, 0, 1], [1.0, 2, 3], (2, 2), device=place.device))
    a.assemble([10, 20, 30])
    assert listed(a.values) == [20, 40]


def test_long_arrays_are_stored_in_pieces(monkeypatch):
    monkeypatch.setattr("plait._matrix.pickling._CHUNK", 12)
    assert listed(again(plait.matrix(SMALL)).toarray()) == SMALL.tolist()


def int32(*numbers):
    return "int32", [np.array(numbers, "<i4").tobytes()]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": int32(0, 2)}, "outside the matrix"),
        ({"indptr": int32(0, 2, 2), "indices": int32(1, 0)}, "not sorted"),
        ({"order": int32(0, 1, 3)}, "order of assembly"),
        ({"starts": int32(0, 3, 3)}, "order of assembly"),
        ({"values": ("float64", [b"123"])}, "damaged"),
        ({"values": ("object", [bytes(16)])}, "damaged"),
    ],
)
def test_damage_never_reaches_a_kernel(change, message):
    function, (version, state) = plait.SparseMatrix.from_coo([1, 0, 1], [1, 0, 1], [1.0, 2, 3], (2, 2)).__reduce__()
    with refused(ValueError, message):
        function(version, state | change)


def test_a_later_version_is_named():
    with refused(ValueError, "version 3 of the format.*upgrade plait"):
        plait.unpickle_matrix(3, {})


@pytest.mark.filterwarnings("ignore:.*fork")
def test_multiprocessing():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert listed(pool.apply(abs, [plait.matrix(-SMALL)]).toarray()) == SMALL.tolist()


@pytest.mark.gpu
def test_a_machine_without_a_gpu_loads_it_on_the_cpu():
    stored = pickle.dumps(plait.matrix(SMALL, device="cuda"))
    program = f"import pickle; a = pickle.loads({stored!r}); print(a.device, a.sum())"
    assert run_python(program, os.environ | {"CUDA_VISIBLE_DEVICES": ""}).split() == ["cpu", "15.0"]


def test_torch_load_needs_no_more_than_the_import(tmp_path):
    torch = pytest.importorskip("torch")
    torch.save({"a": plait.matrix(SMALL), "empty": plait.eye(0), "row": plait.eye(2)[1]}, tmp_path / "a.pt")
    program = f"import plait, torch; print(torch.load({str(tmp_path / 'a.pt')!r})['a'].sum())"
    assert run_python(f"import gc; gc.disable(); {program}; gc.freeze()") == "15.0\n"  # collecting is slow


@pytest.mark.parametrize("map_location", ["cpu", {"cuda:0": "cpu"}, lambda storage, location: storage], ids=type)
def test_map_location(place, map_location):
    torch, file = pytest.importorskip("torch"), io.BytesIO()
    torch.save(place.matrix(SMALL), file)
    for asked, device in [(map_location, "cpu"), (None, place.device)]:
        file.seek(0)
        assert torch.load(file, map_location=asked).device == device
