"""What has been released keeps working. Add to these lists; never take from them."""

import inspect
import json
import re
import sys
from pathlib import Path

import pytest
from test_forks import NAME, SCRIPT, vector  # noqa: F401

import prebuilt
from prebuilt import legacy
from prebuilt.cli.main import main

RELEASED = Path(__file__).with_name("released")
SHARED = "profile='qcom-ir3', flags='BEAM=2', tinygrad='tinygrad_repo', tinygrad_scope='tree', ignore_imports=['far'], "
SHARED += "chunk=True, work_groups='groups.json'"
SAMPLING = "calibration='a.npz', samples='b.npz', thresholds={'y': {'error': 1, 'cosine': 0.5}}, input_name='x', "
SAMPLING += "input_specs={'x': ((1, 3), 'float32'), 'z': (2,)}, out_dir='npu'"
# Every keyword of every builder, and the key of the recipe that the call gives.
KEYS = {
    "PrebuiltModel('m.onnx')": "2752d29801281052",
    f"PrebuiltModel('m.onnx', {SHARED}, compiler='compile.py', metadata_script='helper.py', out_dir='a', "
    "qualify='agreement', samples='b.npz', thresholds={'y': {'error': 1}}, receipt='SUMS')": "d8d139845b563cb7",
    "PrebuiltModel('m.onnx', out_dir='b', outputs='all', input_shapes={'x': (1, 3)}, profile='qcom')": "0a93503aaa0ffbff",
    "PrebuiltCommand('c/w.pkl', 'compile.py', 'python3 $SOURCE $TARGET data.txt', tinygrad=False)": "50fddf80b91566e8",
    "PrebuiltCommand(['d/a.pkl', 'd/b.pkl'], ['compile.py', 'c/w.pkl', Value(7)], "
    f"['A=1 python3 $SOURCES', 'cp data.txt ${{TARGETS[1]}}'], {SHARED}, name='both', in_place=True)": "df27b9be5de14386",
    "PrebuiltCommand('e/w.pkl', 'data.txt', 'HOME=/x A=\"1 2\" python3 -m compile --in=$SOURCE $TARGET')": "1dc0b2a2eaa06cd0",
    "PrebuiltQuantize('m.onnx', calibration='a.npz')": "a308283d067690d6",
    f"PrebuiltQuantize('m.onnx', {SAMPLING})": "0ffe37a588f929e5",
    "PrebuiltAIHub('m.onnx', device='Phone')": "12193788668955f4",
    f"PrebuiltAIHub('m.onnx', {SAMPLING}, device={{'os': 14, 'attributes': ['b', 'a']}}, runtime='onnx', chunk=True, "
    "options={'compile': '--x'}, job_names={'link': 'j'}, budgets={'cpu_layers': 0, 'latency_ms': 2.5}, timeout=9, "
    "aihub_python='python3')": "5457bbd8acef6303",
}
PRINT_KEYS = """
import hashlib, json
env.PrebuiltRelease('r.tar.gz', built, sign='key', production=True, require_profile='cpu', require_flags='A=1',
                    chunk_over=1)
for nodes in built:
    recipe = nodes[0].attributes.prebuilt.assessment().facts.recipe
    print(hashlib.sha256(json.dumps(recipe, sort_keys=True, separators=(',', ':')).encode()).hexdigest()[:16])
Exit(0)
"""
OPTIONS = {
    "verify": "json load no-cache tinygrad signers",
    "inspect": "json disassemble work-groups tinygrad",
    "init": "vendor",
    "adopt": "refresh profile flags builtin",
    "qualify": "samples error cosine against baseline-tinygrad budget-ms on report",
    "samples make": "out model synthetic parent take seed input-name shape range groups share reference",
    "samples verify": "parent",
    "package": "production profile flags scons-arg out sign chunk-over",
    "strip": "production profile flags scons-arg dry-run",
    "unpack": "signers tinygrad",
    "quantize": "calibration samples input-name out-dir shape error cosine",
    "aihub": "from-job onnx-path config device device-os device-attribute runtime calibration samples input-name "
    "out-dir shape error cosine options job-name budget timeout from-step model-id output",
    "store info": "",
    "store gc": "max-mb",
    "merge": "",
    "doctor": "tinygrad on store",
}


def test_keywords_and_keys(scripted):
    for name in ("m.onnx", "a.npz", "b.npz", "groups.json", "SUMS", "c/w.pkl"):
        scripted.write(name, name)
    scripted.declare(f"built = [{', '.join(f'env.{call}' for call in KEYS)}]", PRINT_KEYS)
    assert scripted.scons().split() == list(KEYS.values())


@pytest.mark.parametrize("command", OPTIONS)
def test_commands_and_their_options(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert {"help", *OPTIONS[command].split()} <= set(re.findall(r"--([a-z-]+)", capsys.readouterr().out))


def test_scons_options_and_aliases(scripted):
    options = "--prebuilt=force", "--prebuilt-replace", "--prebuilt-push", "--prebuilt-store=../store", "--prebuilt-on="
    assert "pushed" in scripted.scons(*options, "prebuilt")
    assert "already recorded" in scripted.scons("--prebuilt=auto", "--prebuilt-adopt")
    assert "is fresh" in scripted.scons("--prebuilt=frozen", "prebuilt-verify")


def test_exit_statuses_and_the_json_of_verify(scripted):
    scripted.scons()
    report = json.loads(scripted.prebuilt("verify", "--json", status=0))
    assert {key: type(report[key]) for key in ("ok", "errors", "scope")} == {"ok": bool, "errors": list, "scope": str}
    expected = {"name": "warp", "check_file": "models/prebuilt_check.json", "target": "CPU", "ok": True}
    expected |= {"key": scripted.checks()["warp"]["prebuilt"]["key"], "state": "fresh"}
    assert report["records"][0].items() >= (expected | {"reasons": [], "notes": [], "unchecked": []}).items()
    scripted.flip("models/warp.pkl")
    scripted.prebuilt("verify", status=1)
    scripted.write("models/prebuilt_check.json", "{")
    scripted.prebuilt("verify", status=2)
    scripted.prebuilt("no-such-command", status=2)


def test_the_json_of_inspect(built):
    report = json.loads(built.prebuilt("inspect", "models/m_tinygrad.pkl", "--json"))
    assert report.keys() >= {"file", "size", "sha256", "jits", "value", "notes"} and report["value"] is None
    jit = report["jits"][""]
    assert jit.keys() >= {"device", "renderer", "kernels", "image_kernels", "batches", "kernel_names"}
    assert jit["inputs"]["calib"] == {"shape": [1, 3], "dtype": "float32", "device": "NPY"}
    assert jit["outputs"] == {"0": {"shape": [1, 16], "dtype": "float32"}}
    assert jit["bytes"].keys() >= {"weights", "scratch", "scratch_saved", "code"}


def test_python_names():
    def parameters(function):
        return " ".join(inspect.signature(function).parameters)

    assert parameters(prebuilt.load) == parameters(prebuilt.identity) == "path device"
    assert parameters(prebuilt.generate) == parameters(prebuilt.exists) == "env"
    error = prebuilt.IntegrityError("a", "b", "c", "d")
    assert (error.path, error.cause, error.expected, error.actual) == error.args == ("a", "b", "c", "d")
    script = legacy.Script({})
    for function in (script.compute_signature, script.verify_prebuilt, script.write_check):
        assert parameters(function) == "model_name flags"
    assert parameters(script.outputs_match) == parameters(script.packaged_prebuilt_matches) == "model_name"
    assert legacy.QCOM_FLAGS == "DEV=QCOM IMAGE=2 FLOAT16=1 NOLOCALS=1 JIT_BATCH_SIZE=0 OPENPILOT_HACKS=1"


def test_the_files_that_an_earlier_init_wrote(vector):  # noqa: F811
    vector.write("site_scons/site_tools/prebuilt_models.py", (RELEASED / "tool.txt").read_bytes())
    vector.write(SCRIPT, (RELEASED / "script.txt").read_bytes())
    vector.write("SConstruct", (vector / "SConstruct").read_text().replace("prebuilt.generate", "'prebuilt_models'"))
    assert "is fresh" in vector.scons("prebuilt-verify")
    assert vector.run(sys.executable, SCRIPT) == f"{NAME}: OK\n"
    assert vector.run(sys.executable, SCRIPT, "write") == f"{NAME}: check written\n"
    assert "kept your" not in vector.prebuilt("init")
