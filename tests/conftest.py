import pickle
import shutil
import sysconfig
import urllib.parse
import venv
from pathlib import Path

import models
import pytest
import servers
from old_forks import MODELS, NAME, VECTOR, write_old_record
from workspace import Workspace


@pytest.fixture(scope="session")
def new_tree(tmp_path_factory, worker_id):
    """Trees share lowered kernels, to save time. Each has its own store and digests."""
    base = tmp_path_factory.getbasetemp()
    shared = (base if worker_id == "master" else base.parent) / "shared"

    def make(source=None, name="tree"):
        folder = tmp_path_factory.mktemp("case")
        (folder / "home/cache").mkdir(parents=True)
        for area in ("kernels", "bytecode", "toolchain"):
            (shared / area).mkdir(parents=True, exist_ok=True)
            (folder / "home/cache" / area).symlink_to(shared / area)
        if source:
            shutil.copytree(source.root, folder / name, symlinks=True)
        return Workspace(folder / name, folder / "home")

    return make


@pytest.fixture
def tree(new_tree):
    return new_tree()


@pytest.fixture
def scripted(tree):
    """Declares models/warp.pkl, made by a script; not yet built."""
    return tree.scripted()


def _built_once(new_tree, keywords):
    tree = new_tree()
    tree.real_tinygrad()
    tree.write("models/m.onnx", models.small())
    tree.declare(f"env.PrebuiltModel('models/m.onnx'{keywords})")
    assert tree.compiled() == ["m"]
    return tree


@pytest.fixture(scope="session")
def built_original(new_tree):
    return _built_once(new_tree, "")


@pytest.fixture
def built(new_tree, built_original):
    """models/m.onnx, compiled for the CPU by the real tinygrad in tinygrad_repo."""
    return new_tree(built_original)


@pytest.fixture(scope="session")
def crossed_original(new_tree):
    pytest.importorskip("tinymesa", reason="needs the qcom extra, which has no wheel for this platform")
    return _built_once(new_tree, ", profile='qcom-ir3'")


@pytest.fixture
def crossed(new_tree, crossed_original):
    """The same, cross-compiled for the Adreno."""
    return new_tree(crossed_original)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that lacks a server or an extra")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips") and not item.get_closest_marker("skipif"):
        report.outcome = "failed"
    return report


@pytest.fixture
def vector(tree):
    """The published test vector, with an old record."""
    for name, text in {"docs/a.md": "one", "docs/a/b.md": "two", "tinygrad/__init__.py": "three"}.items():
        tree.write(f"tinygrad_repo/{name}", f"{text}\n")
    for junk in (".git/HEAD", "tinygrad/__pycache__/a.pyc"):
        tree.write(f"tinygrad_repo/{junk}", "left out")
    tree.write("selfdrive/modeld/get_model_metadata.py", "script\n")
    tree.write(f"{MODELS}/{NAME}.onnx", "onnx\n")
    tree.write(f"{MODELS}/{NAME}_tinygrad.pkl", pickle.dumps("QCOM"))
    tree.write(f"{MODELS}/{NAME}_metadata.pkl", pickle.dumps({}))
    write_old_record(tree, VECTOR)
    tree.declare(f"env.PrebuiltModel('{MODELS}/{NAME}.onnx', profile='qcom')")
    return tree


@pytest.fixture
def hand_built(built):
    """A real CPU build in openpilot's layout, made as if by hand."""
    (built / MODELS).mkdir(parents=True)
    for suffix in (".onnx", "_tinygrad.pkl", "_metadata.pkl"):
        (built / f"models/m{suffix}").rename(built / MODELS / f"{NAME}{suffix}")
    shutil.rmtree(built / "models")
    built.write("selfdrive/modeld/get_model_metadata.py", models.HOST_METADATA)
    built.write("selfdrive/modeld/shapes.py", models.HOST_SHAPES)
    built.declare(
        f"env.PrebuiltModel('{MODELS}/{NAME}.onnx', metadata_script='selfdrive/modeld/get_model_metadata.py')"
    )
    return built


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    """Python with numpy and a compiler, and no SCons, tinygrad, onnxruntime or plugin."""
    venv.create(folder := tmp_path_factory.mktemp("bare"), symlinks=True)
    for pattern in ("numpy*", "ziglang*"):
        for package in Path(sysconfig.get_path("platlib")).glob(pattern):
            (next(folder.glob("lib/*/site-packages")) / package.name).symlink_to(package)
    return folder / "bin/python"


@pytest.fixture
def device(tmp_path, bare_python):
    """Its server, and the variables that send jobs to it."""
    query = urllib.parse.urlencode({"python": bare_python, "cache": tmp_path / servers.AWKWARD})
    with servers.sshd(tmp_path) as (server, variables):
        yield server, variables | {"PREBUILT_ON": f"ssh://device?{query}"}
