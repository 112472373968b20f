"""The processes that a test starts."""

import os
from contextlib import suppress
from pathlib import Path


def python_path():
    """With which another process finds the tests' helpers."""
    tests = str(Path(__file__).parents[1])
    return os.pathsep.join(filter(None, [tests, os.environ.get("PYTHONPATH")]))


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def working_in(folder):
    """Those whose current folder it is."""
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            if link.readlink() == folder.resolve() and is_running(link.parent.name):
                found.append((link.parent / "cmdline").read_text()[:80])
    return found
