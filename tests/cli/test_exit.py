"""Only the command's own process skips the last garbage collection."""

import subprocess
import sys

import pytest

PROGRAM = """
import atexit, gc, sys
from relume.cli.main import main

atexit.register(lambda: print("frozen" if gc.get_freeze_count() > at_start else "collected"))
at_start, log = gc.get_freeze_count(), open(sys.argv.pop(), "w")

def run():
    log.write("kept")
    return main()

sys.exit(run())
"""


def run_as(script, log):
    script.parent.mkdir(exist_ok=True)
    script.write_text(PROGRAM)
    command = [sys.executable, "-P", script, "--version", log]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1]


@pytest.mark.parametrize("name", ["wrapper.py", "relume/wrapper.py"])
def test_a_program_that_calls_main_loses_no_output(tmp_path, name):
    assert run_as(tmp_path / name, log := tmp_path / "log") == "collected"
    assert log.read_text() == "kept"


@pytest.mark.parametrize("name", ["relume", "relume/__main__.py", "relume.exe/__main__.py"])
def test_the_command_skips_it(tmp_path, name):
    assert run_as(tmp_path / name, tmp_path / "log") == "frozen"
