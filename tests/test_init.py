"""prebuilt init: the rules that it writes for each of openpilot's layouts, and what it leaves alone."""

import json
import pickle
import re
import shutil

import pytest
from workspace import PROJECT, Workspace

from prebuilt.cli.main import main

MODELD = "openpilot/selfdrive/modeld"
SCONSCRIPT = f"{MODELD}/SConscript"
EXAMPLES = "tinygrad_repo/examples/openpilot"
DEVICE = "DEV=QCOM IMAGE=1 FLOAT16=1 NOLOCALS=1 JIT_BATCH_SIZE=0"
# Its pickle says how it was called.
ECHO = """
import argparse, os, pickle  # stands for a script that compiles with tinygrad
parser = argparse.ArgumentParser()
%s
given = vars(parser.parse_args())
pickle.dump(given | {"DEV": os.environ["DEV"]}, open(given.pop("output"), "wb"))
"""
SHOW_RULES = """
import json
rules = env.fs.Top.attributes.prebuilt.rules.values()
print(json.dumps({f'{os.path.basename(d.folder)}/{d.name}': d.settings for d in (rule.declaration for rule in rules)}))
Exit(0)
"""


def echo(*arguments, switches=()):
    calls = [repr(name) for name in arguments] + [f"{name!r}, action='store_true'" for name in switches]
    return ECHO % "\n".join(f"parser.add_argument({call})" for call in calls)


@pytest.fixture
def fork(tree):
    """The example's files, with nothing that could really be compiled."""
    shutil.copytree(PROJECT / "examples/fork/tree", tree.root, dirs_exist_ok=True)
    tree.write("tinygrad_repo/tinygrad/__init__.py", "")
    for name in ("driving_supercombo", "big_driving_supercombo", "dmonitoring_model"):
        tree.write(f"{MODELD}/models/{name}.onnx", name)
    tree.commit()
    tree.write(".gitignore", b"*.pkl*\r\nbuild/\r\n.sconsign*\r\n__pycache__/")
    return tree


@pytest.fixture
def init(fork, capsys):
    def run(*arguments, status=0):
        assert main(["init", str(fork.root), *arguments]) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def switch(init):
    return lambda *arguments: init("--write", "--no-vendor", *arguments).out


def declared(tree: Workspace, **variables):
    """Each rule's settings, as scons reads them."""
    tree.write("site_scons/show", (tree / "site_scons/SConstruct.models").read_text() + SHOW_RULES)
    return json.loads(tree.scons("-f", "site_scons/show", **variables))


def spelled(settings):
    return set(map("=".join, settings["flags"].items()))


def gaps(output):
    return re.findall("^not covered: (.*)", output, re.MULTILINE)


def remove(tree, *names):
    for name in names:
        (tree / MODELD / name).unlink()


def with_split_models(tree):
    remove(tree, "models/driving_supercombo.onnx", "models/big_driving_supercombo.onnx")
    for name in ("driving_vision", "driving_policy", "big_driving_vision"):
        tree.write(f"{MODELD}/models/{name}.onnx", name)


def test_mid_2026(fork, switch):
    assert gaps(switch()) == []
    rules = declared(fork, USBGPU="1")
    names = ["driving_tinygrad", "dmonitoring_model", "dm_warp_64x32_tinygrad", "tg_input_devices"]
    big = rules.pop("usbgpu/big_driving_tinygrad")
    assert sorted(rules) == sorted(f"{folder}/{name}" for folder in ("qcom", "cpu") for name in names)
    assert spelled(big) == {"DEV=USB+AMD:LLVM", "WARP_DEV=CPU", "FLOAT16=1"} and "big_driving_super" in big["command"]
    assert spelled(rules["qcom/driving_tinygrad"]) == spelled(rules["qcom/dmonitoring_model"]) == set(DEVICE.split())
    assert "--model-size 8x8 --camera-resolutions 64x32" in rules["cpu/driving_tinygrad"]["command"]
    assert "--frame-skip 4" in rules["cpu/driving_tinygrad"]["command"]
    assert '"WARP_DEV": "QCOM"' in rules["qcom/tg_input_devices"]["command"]


def test_0_11_1_has_two_driving_models_and_no_prefix(fork, switch):
    with_split_models(fork)
    script = (fork / MODELD / "compile_modeld.py").read_text()
    option = '    parser.add_argument("--onnx", required=True)\n'
    both = "".join(option.replace("onnx", f"{part}-onnx") for part in ("vision", "policy"))
    fork.write(f"{MODELD}/compile_modeld.py", script.replace(option, both))
    (fork / "openpilot/selfdrive").rename(fork / "selfdrive")
    (fork / "openpilot/selfdrive").symlink_to("../selfdrive")
    assert gaps(switch())[0] == "selfdrive/modeld/models/big_driving_vision.onnx"
    command = declared(fork)["qcom/driving_tinygrad"]["command"]
    assert re.search(r"--vision-onnx \S+/driving_vision.onnx --policy-onnx \S+/driving_policy.onnx", command)


def test_0_11_0_keeps_image_from_the_warps_and_redirects_their_script(fork, switch):
    with_split_models(fork)
    remove(fork, "compile_modeld.py", "compile_dm_warp.py", "helpers.py")
    fork.write(
        f"{MODELD}/compile_warp.py",
        """
        import pathlib, pickle
        from openpilot.common.transformations.camera import ROAD
        MODELS_DIR = pathlib.Path(__file__).parent / "models"
        def run_and_save_pickle():
            for kind in ("warp", "dm_warp"):
                (MODELS_DIR / f"{kind}_{ROAD.width}x{ROAD.height}_tinygrad.pkl").write_bytes(pickle.dumps(kind))
        """,
    )
    fork.write(
        SCONSCRIPT,
        """
        flags = {'Darwin': f'DEV=CPU HOME={home} JIT=2', 'larch64': 'DEV=QCOM FLOAT16=1'}.get(arch, 'DEV=CPU THREADS=0')
        image = 'IMAGE=2' if arch == 'larch64' else 'IMAGE=0'
        warps('compile_warp.py')
        in_chunks('compile3.py', ['driving_vision', 'driving_policy', 'dmonitoring_model'])
        """,
    )
    switch()
    rules = declared(fork)
    assert spelled(rules["qcom/warps"]) == {"DEV=QCOM", "FLOAT16=1"}
    assert spelled(rules["qcom/driving_policy"]) == {"DEV=QCOM", "FLOAT16=1", "IMAGE=2"}
    assert spelled(rules["cpu/driving_vision"]) == {"DEV=CPU", "THREADS=0", "IMAGE=0"}
    assert "'DEV=CPU JIT=2' if sys.platform == 'darwin'" in (fork / SCONSCRIPT).read_text()
    assert fork.compiled(f"{MODELD}/models/cpu/warp_64x32_tinygrad.pkl") == ["cpu/warps"]
    assert "is up to date" in switch()


def test_0_10_keeps_its_native_rules(fork, switch):
    with_split_models(fork)
    remove(fork, "compile_modeld.py", "compile_dm_warp.py", "helpers.py")
    fork.write(f"{MODELD}/dmonitoringmodeld.py", "PATH = 'dmonitoring_model_tinygrad.pkl'  # and no metadata")
    fork.write(
        SCONSCRIPT,
        """
        Import('env', 'arch')
        # Frames are warped by native code.
        env.Command('warp.so', [], 'touch $TARGET')
        def rule(name):
          env.Command(f'{name}_tinygrad.pkl', [], 'DEV=QCOM python3 compile3.py' if arch else 'DEV=LLVM IMAGE=0 x')
        for name in ['driving_vision', 'driving_policy', 'dmonitoring_model']:
          rule(name)
        env.Program('both', 'tinygrad.cc')
        """,
    )
    assert gaps(switch())[-1] == "line 9 of the old SConscript, which builds more than models"
    rules = declared(fork)
    assert len(rules) == 6 and spelled(rules["cpu/driving_policy"]) == {"DEV=LLVM", "IMAGE=0"}
    assert [type(rules[f"qcom/{name}"]["metadata"]) for name in ("driving_policy", "dmonitoring_model")] == [str, int]
    assert "# Frames are warped" in (text := (fork / SCONSCRIPT).read_text()) and "chunk" not in text
    assert "touch" in fork.scons(f"{MODELD}/warp.so")
    assert "is up to date" in switch()


def test_late_2026(fork, switch):
    remove(fork, "compile_modeld.py", "compile_dm_warp.py", "get_model_metadata.py")
    fork.write(f"{MODELD}/helpers.py", "import os\ndef gpu_present():\n  return 'USBGPU' in os.environ")
    fork.write("openpilot/link.py", "def link_up():\n  return True")
    fork.write("openpilot/system/camerad/cameras/nv12_info.py", "def get_nv12_info(w, h):\n  return 128, h, 16, 9999")
    fork.write(f"{EXAMPLES}/compile_onnx.py", echo("onnx", "output", "--device-input", switches=["--out-of-band"]))
    options = "--frame --warp-to --layout --frames --border-fill --transform-device --output"
    fork.write(f"{EXAMPLES}/compile_warp.py", echo(*options.split()))
    fork.write(
        SCONSCRIPT,
        """
        from openpilot.common.transformations.camera import ROAD
        from openpilot.link import link_up
        flags = 'DEV=QCOM IMAGE=1' if on_device else 'DEV=CPU' if arch != 'Darwin' else 'DEV=METAL JIT=2'
        usb = 'DEBUG=1 DEV=USB+AMD:LLVM GMMU=0'
        for name in ('dmonitoring_model', 'driving_supercombo'):
          rule(f'{flags} python3 "{here}/compile_onnx.py" {name}.onnx {pickle} --device-input "*" --out-of-band')
        rule('compile_warp.py')
        """,
    )
    assert gaps(switch()) == [f"{MODELD}/models/big_driving_supercombo.onnx"]
    assert "usbgpu/big_driving_warp_64x32_tinygrad" in declared(fork, USBGPU="1")
    fork.scons()
    made = {path.stem: pickle.loads(path.read_bytes()) for path in (fork / MODELD / "models").glob("*.pkl")}
    assert len(made) == 4 and {each["DEV"] for each in made.values()} == {"CPU"}
    driving = made["driving_tinygrad"]
    assert driving["onnx"].endswith("driving_supercombo.onnx") and driving["onnx"].startswith("/")
    assert (driving["device_input"], driving["out_of_band"]) == ("*", True)
    frames = [made[f"{kind}_warp_64x32_tinygrad"]["frame"] for kind in ("driving", "dm")]
    assert frames == ["64,32,128,32,16,6144", "64,32,128,32,16,9999"]


def test_what_has_no_rule_is_listed(fork, switch):
    fork.git("add", "-f", fork.write(f"{MODELD}/models/driving_tinygrad.pkl", "from a device"))
    fork.write("extras/compile_nav.py", "import tinygrad")
    fork.write("extras/compile_fonts.py", "")
    fork.write("extras/nav.onnx.chunkmanifest", "1")
    warp = (fork / MODELD / "compile_dm_warp.py").read_text()
    fork.write(f"{MODELD}/compile_dm_warp.py", f"{warp}parser.add_argument('--gain', required=True)")
    fork.write(SCONSCRIPT, (fork / SCONSCRIPT).read_text() + "flags += ' BEAM=2'\nother = f'DEV=QCOM IMAGE={level()}'")
    assert gaps(switch()) == [
        "extras/compile_nav.py",
        "extras/nav.onnx",
        f"{MODELD}/compile_dm_warp.py (it needs --gain)",
        "the old SConscript's flags BEAM=2",
        "the old SConscript's flags DEV=QCOM IMAGE={?}",
        "committed pickles with no record (driving_tinygrad.pkl): to keep them, move them to qcom/ first, "
        f"and run scons --prebuilt-adopt {MODELD}/models/qcom/*.pkl*",
    ]


def test_printing_and_writing_again_lose_nothing(fork, init, switch):
    old = b"\xef\xbb\xbf" + (fork / SCONSCRIPT).read_bytes().replace(b"\n", b"\r\n")
    fork.write(SCONSCRIPT, old)
    before, printed = fork.state(), init()
    assert {name.split("/")[0] for name, _ in fork.state().items() ^ before.items()} == {"site_scons"}
    assert f"!/{MODELD}/models/qcom/*.pkl*" in printed.err
    switch()
    assert (fork / SCONSCRIPT).read_text() == printed.out and (fork / f"{SCONSCRIPT}.old").read_bytes() == old
    before = fork.state()
    assert "is up to date" in switch() and "Prebuilt" not in init().out and fork.state() == before
    assert "the old one is SConscript.old1" in switch("--flags=IMAGE=2 BEAM=1")
    assert f"{DEVICE.replace('IMAGE=1', 'IMAGE=2')} BEAM=1" in (fork / SCONSCRIPT).read_text()
    assert (fork / f"{SCONSCRIPT}.old").read_bytes() == old


def test_git_lets_in_what_is_committed_and_each_clone_gets_the_driver(fork, init):
    assert "sys.path.append" in init("--write").out
    folder = f"{MODELD}/models"
    ignored = [f"{folder}/cpu/a.pkl", f"{folder}/a.pkl", "site_scons/prebuilt/build/__pycache__/a.pyc"]
    kept = [f"{folder}/qcom/a.pkl.chunk01of01", f"{folder}/qcom/a.json", "site_scons/prebuilt/build/build.py"]
    assert fork.git("check-ignore", *ignored, *kept).split() == ignored
    assert not (fork / ".gitattributes").exists()
    assert fork.git("check-attr", "merge", f"{folder}/qcom/prebuilt_check.json").endswith("merge: prebuilt\n")
    fork.commit()
    clone = fork.clone()
    clone.prebuilt("init")
    assert "python3 -m prebuilt merge %O %A %B" in clone.git("config", "merge.prebuilt.driver")
    assert clone.git("status", "--porcelain") == ""


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        (SCONSCRIPT, "<<<<<<< HEAD", "SConscript cannot be read as Python"),
        ("openpilot/common/transformations/model.py", "", "transformations.model does not define it"),
    ],
)
def test_a_tree_that_init_cannot_follow_is_left_alone(fork, init, name, text, cause):
    fork.write(name, text)
    before = fork.state()
    assert cause in init("--write", status=2).err and fork.state() == before
