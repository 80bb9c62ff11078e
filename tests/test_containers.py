"""The container of late 2026: opcodes that name buffers by persistent ids, then one block of their data."""

import io
import json
import pickle
import weakref

import host_scripts
import pytest
from tinygrad import dtypes

from prebuilt.loading.unpickling import Loader
from prebuilt.storage import pickles

DAEMON = """
import numpy as np, prebuilt
from tinygrad import Tensor
first, second = (prebuilt.load("models/m.pkl")["run"] for _ in range(2))
results = [run(x=Tensor(np.full(100, x, "f"), device="CPU").realize()) for run, x in ((first, 1), (second, 5))]
print([result.numpy()[99].item() for result in results])
"""


def with_block(ids, block, protocol=4):
    class Saver(pickle.Pickler):
        def persistent_id(self, value):
            return ids[value.start] if isinstance(value, slice) else None

    opcodes = io.BytesIO()
    Saver(opcodes, protocol).dump({"on": "QCOM", "weights": [slice(index, None) for index in range(len(ids))]})
    return opcodes.tell().to_bytes(8, "little") + opcodes.getvalue() + block


@pytest.mark.parametrize("protocol", [4, 5])
def test_every_truncation_is_refused(protocol):
    data = with_block([(3, dtypes.half, 0), (5, dtypes.float, 256), (2, dtypes.half, 512)], bytes(516), protocol)
    assert pickles.survey(io.BytesIO(data)) == "QCOM"
    for length in range(len(data)):
        with pytest.raises(pickles.BrokenPickle):
            pickles.survey(io.BytesIO(data[:length]))


def test_other_persistent_ids_are_refused_and_nothing_is_run(tmp_path):
    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(pickles.BrokenPickle, match=r"not named by \(size, dtype, offset\)"):
        pickles.survey(io.BytesIO(with_block([Writes()], b"")))
    assert not (tmp_path / "ran").exists()


def test_the_files_bytes_are_let_go_with_no_garbage_collection():
    file = io.BytesIO(with_block([], b""))
    alive = weakref.ref(file)
    assert Loader(file).load() == {"on": "QCOM", "weights": []}
    del file
    assert alive() is None


@pytest.mark.parametrize("form", [pytest.param("whole", marks=pytest.mark.slow), "retargetable"])
def test_it_is_built_verified_inspected_and_loaded(tree, form):
    tree.write("save.py", host_scripts.WITH_BLOCK)
    tree.declare(f"env.PrebuiltCommand('models/m.pkl', 'save.py', 'python3 $SOURCE $TARGET {form}', chunk=True)")
    assert tree.compiled() == ["m"]
    assert "passed the load check" in tree.prebuilt("verify", "--load")
    jit = json.loads(tree.prebuilt("inspect", "--json", "models/m.pkl"))["jits"]["['run']"]
    assert (jit["kernels"], jit["bytes"]["weights"]) == (2, 400) and jit["bytes"]["code"]
    assert tree.run(tree.python, "-c", DAEMON) == "[200.0, 208.0]\n"


def test_the_target_and_the_end_are_found_wherever_they_lie_among_plain_opcodes():
    for count in range(0, 700, 3):
        data = pickle.dumps([*[ord(".")] * count, 1.5, ord("Q") << 8, "QCOM", *[None] * count], 4)
        assert pickles.survey(io.BytesIO(data)) == "QCOM"
        with pytest.raises(pickles.BrokenPickle, match="cut short"):
            pickles.survey(io.BytesIO(data[:-1]))
