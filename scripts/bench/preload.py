"""--preload with modules that forked ranks cannot share, on 2 ranks."""

from __future__ import annotations

import subprocess
import time
from pathlib import Path

from measure import ROOT, Row, Rows, interleaved, launchers, program, started

MODULES = "torch,transformers.trainer,datasets,lightning"


def trial(command: list[str]) -> Row:
    script = program("imports.py", f"import os, {MODULES}; os._exit(0)")
    began = time.monotonic()
    with open("log", "w") as log, started([*command, script], stderr=log) as job:
        assert job.wait() == 0
    assert Path("log").read_text().count("each rank imports it") == 3 * ("--preload" in command)
    return {"start to the end of the imports (s)": time.monotonic() - began}


def run(runs: int) -> Rows:
    subprocess.run([ROOT / "scripts/setup", "frameworks"], check=True)
    plain = launchers(2, str(ROOT / ".venv-frameworks/bin/python"))["nodelaunch"]
    return interleaved(runs, {"--preload": [*plain, "--preload", MODULES], "without": plain}, trial)
