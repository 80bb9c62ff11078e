"""The docs' commands run, and the reference leaves nothing out."""

import pickle
import re
import shlex
from types import SimpleNamespace

import models
import numpy as np
import pytest
import servers
from test_forks import MODELS, NAME, SCRIPT, old_signature, write_old_record
from workspace import PROJECT, QCOM_FLAGS

from prebuilt.cli import main
from prebuilt.records import flags
from prebuilt.tool import keywords

PAGES = {path.stem: path.read_text() for path in [PROJECT / "README.md", *(PROJECT / "docs").glob("*.md")]}


def blocks(text):
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def follow(tree, *pages, **variables):
    """Run each sh block, and write each Python block that starts with a file's name."""
    variables["PATH"] = f"{servers.BIN}:{tree.variables['PATH']}"
    for kind, body in (block for page in pages for block in blocks(PAGES[page])):
        if kind == "sh":
            tree.run("bash", "-euo", "pipefail", "-c", body, **variables)
        elif kind == "python" and body.startswith("# "):
            tree.write(body.partition("\n")[0][2:], body)


@pytest.fixture
def reader(tree):
    (tree.home / "model.onnx").write_bytes(models.small().SerializeToString())
    np.savez(tree.home / "frames.npz", **models.small_inputs(40))
    return tree


@pytest.mark.slow
def test_from_the_tutorial_to_a_release(reader):
    follow(reader, "tutorial", "qualification", "releasing", CC=models.clang(reader))
    assert not (reader / f"models/{NAME}.onnx").exists()


@pytest.mark.slow
def test_int8(reader):
    follow(reader, "tutorial", "qualification", "aihub")
    assert f"{NAME}_int8" in reader.checks()


@pytest.mark.slow
def test_cross_compiling(reader):
    pytest.importorskip("tinymesa", reason="needs the qcom extra")
    follow(reader, "tutorial", "adreno")
    assert (reader / "groups.json").exists()


@pytest.mark.slow
def test_remote_builds(reader, tmp_path):
    with servers.sshd(tmp_path) as (_, variables):
        follow(reader, "tutorial", "remote", **variables)
    assert any((tmp_path / ".cache/scons-prebuilt/received").iterdir())


@pytest.mark.slow
def test_migrating_and_the_workflow(tree):
    """No device is here to make the fork's pickle, so it is an object with a captured JIT's interface."""
    shapes = {"calib": ((1, 3), "f"), "input_img": ((1, 256), "B")}
    described = [(SimpleNamespace(shape=shape), (), SimpleNamespace(fmt=fmt), "QCOM") for shape, fmt in shapes.values()]
    captured = SimpleNamespace(expected_names=list(shapes), expected_input_info=described, jit_cache=[])
    metadata = {
        "output_slices": {},
        "output_shapes": {},
        "input_shapes": {k: shape for k, (shape, _) in shapes.items()},
    }
    tree.write(f"{MODELS}/{NAME}_tinygrad.pkl", pickle.dumps(SimpleNamespace(captured=captured)))
    tree.write(f"{MODELS}/{NAME}_metadata.pkl", pickle.dumps(metadata))
    tree.write(f"{MODELS}/{NAME}.onnx", models.small())
    tree.real_tinygrad()
    for script in ("tinygrad_repo/examples/openpilot/compile3.py", "selfdrive/modeld/get_model_metadata.py", SCRIPT):
        tree.write(script, "raise SystemExit('nothing may be compiled')")
    tree.write("SConstruct", "env = Environment(tools=[])\nSConscript('selfdrive/modeld/SConscript', 'env')")
    write_old_record(tree, signature := old_signature(tree, QCOM_FLAGS))
    tree.commit()
    follow(tree, "migrating")
    record = tree.checks(MODELS)[NAME]
    assert (record["signature"], record["prebuilt"]["built"]["adopted"]) == (signature, "old record")
    command = (PROJECT / "examples/github-actions.yml").read_text().rpartition("run: ")[2]
    assert "passed the load check" in tree.run("bash", "-c", command, PATH=f"{servers.BIN}:{tree.variables['PATH']}")


def test_commands_that_need_a_service_at_least_parse(monkeypatch):
    lines = [line for text in PAGES.values() for _, body in blocks(text) for line in body.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("prebuilt ")]
    for name in main.COMMANDS:
        monkeypatch.setattr(f"prebuilt.cli.{name}.run", lambda arguments: 0)
    assert len(commands) > 20 and not any(map(main.main, commands))


def test_every_keyword_command_profile_and_variable_is_documented():
    everything = "".join(PAGES.values())
    source = "".join(path.read_text() for path in (PROJECT / "prebuilt").rglob("*.py"))
    variables = set(re.findall(r'environ\.get\("(PREBUILT_\w+)', source)) - {"PREBUILT_CHILD"}
    names = [
        *keywords.DEFAULTS,
        *main.COMMANDS,
        *flags.PROFILES,
        *variables,
        *re.findall('"(--prebuilt[a-z-]*)"', source),
    ]
    assert [name for name in names if not re.search(f"`{name}[`=]", everything)] == []
    assert flags.PROFILES["qcom"] in PAGES["reference"]


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
            path = (PROJECT if page == "README" else PROJECT / "docs") / (target or f"{page}.md")
            headings = [
                re.sub(r"[^\w -]", "", line).strip().lower().replace(" ", "-")
                for line in path.read_text().splitlines()
                if line.startswith("#")
            ]
            assert not anchor or anchor in headings, (page, anchor)
