"""`lock_directory` across processes."""

import subprocess
import sys

import pytest

from sigmaserve_models.utils.errors import SetupError
from sigmaserve_models.utils.files import lock_directory

HOLD_LOCK = """
import pathlib, sys
from sigmaserve_models.utils.files import lock_directory
with lock_directory(pathlib.Path(sys.argv[1])):
    print("locked", flush=True)
    sys.stdin.read()
"""


def test_lock_is_released_when_its_process_is_killed(tmp_path):
    command = [sys.executable, "-c", HOLD_LOCK, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "locked\n"
        with pytest.raises(SetupError, match="Another run is writing"), lock_directory(tmp_path):
            pass
        process.kill()
    with lock_directory(tmp_path):
        pass
