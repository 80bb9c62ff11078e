"""scons and scripts skip Python's last collection, unless the host's code counts on it."""

import pytest
from workspace import HEADER

# A function ties the globals into a cycle, which only a collection ends.
HABITS = {
    "an open file": "def cycle(): pass\nfile = open(%r, 'w')\nfile.write('all of it')\n",
    "a finaliser": (
        "class Last:\n    def __del__(self, open=open):\n        with open(%r, 'w') as file: file.write('all of it')\n"
        "last = Last()\n"
    ),
}


@pytest.mark.parametrize("habit", HABITS)
def test_what_an_sconscript_or_a_script_leaves_to_the_end_is_written(scripted, habit):
    left = {name: scripted.home / name for name in ("by scons", "by the script")}
    script = (scripted / "compile.py").read_text()
    scripted.write("compile.py", script + HABITS[habit] % str(left["by the script"]))
    scripted.write("SConstruct", (scripted / "SConstruct").read_text() + HABITS[habit] % str(left["by scons"]))
    scripted.scons()
    assert {name: path.read_text() for name, path in left.items()} == dict.fromkeys(left, "all of it")


def test_an_ordinary_scons_skips_it(tree):
    report = "import atexit, gc\natexit.register(lambda: print('skipped', gc.get_freeze_count() > 0))\n"
    tree.write("SConstruct", report + HEADER)
    assert "skipped True" in tree.scons()
