import subprocess
import sys

from harness import ROOT, need_root


def test_short_soak_holds():
    need_root()
    command = [sys.executable, ROOT / "scripts/chaos", "--trials=100", "--workers=2"]
    assert (
        subprocess.run(command, capture_output=True, text=True).stdout == "100 of 100 trials held\n"
    )
