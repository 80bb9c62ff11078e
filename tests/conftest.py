import shutil

import models
import pytest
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
