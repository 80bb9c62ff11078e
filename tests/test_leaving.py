"""scons and scripts skip Python's last collection, unless the host's code counts on it."""

import pytest
from workspace import HEADER

# A function ties the globals into a cycle, which only a collection ends. This leaves it to the last one.
# Python itself flushes such a file only if it has been through a collection.
ONLY_THE_LAST = "import gc\ngc.collect()\ngc.set_threshold(0)\n"
TOOL = "def generate(env): pass\ndef exists(env): return True\n"
FINALISED = "    def __del__(self, open=open):\n        with open(%r, 'w') as file: file.write('all of it')\n"
HABITS = {
    "an open file": "def cycle(): pass\nfile = open(%r, 'w')\nfile.write('all of it')\n",
    "a finaliser": f"class Last:\n{FINALISED}last = Last()\n",
    "a stream with a finaliser": f"import io\nclass Last(io.StringIO):\n{FINALISED}last = Last()\n",
}
REPORT = "import atexit, gc\natexit.register(lambda: print('skipped', gc.get_freeze_count() > frozen))\n"


@pytest.mark.parametrize("habit", HABITS)
def test_what_an_sconscript_or_a_script_leaves_to_the_end_is_written(scripted, habit):
    left = {name: scripted.home / name for name in ("by scons", "by the script")}
    script = (scripted / "compile.py").read_text()
    ending = HABITS[habit] + ONLY_THE_LAST
    scripted.write("compile.py", script + ending % str(left["by the script"]))
    scripted.write("SConstruct", (scripted / "SConstruct").read_text() + ending % str(left["by scons"]))
    scripted.scons()
    assert {name: path.read_text() for name, path in left.items()} == dict.fromkeys(left, "all of it")


@pytest.mark.parametrize(
    ("place", "is_skipped"), [("unread.py", True), ("site_scons/site_init.py", False), ("tools/own.py", False)]
)
def test_scons_skips_it_unless_some_file_of_the_hosts_has_a_finaliser(tree, place, is_skipped):
    tree.write("tools/own.py", TOOL)
    tree.write(place, TOOL + HABITS["a finaliser"] % str(tree.home / "left"))
    start = "frozen = gc.get_freeze_count()\nEnvironment(tools=['own'], toolpath=['tools'])\n"
    tree.write("SConstruct", REPORT + start + HEADER)
    assert f"skipped {is_skipped}" in tree.scons()
