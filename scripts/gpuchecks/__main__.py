"""Checks nodelaunch on this machine's GPUs. With none, the same code runs on CPUs.

Each part ends within ten minutes, and the most valuable come first. With one GPU, two ranks share
it. Leave the GPUs otherwise idle, as some checks read their memory.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import devices
import hangs
import restarts
import speed
import states
import torch
from checking import GPUS, ROOT, Check

PARTS: dict[str, dict[str, Callable[[Check], str]]] = {
    "restarts": restarts.CHECKS,
    "snapshots": states.CHECKS,
    "hangs": hangs.CHECKS,
    "speed": speed.CHECKS,
    "devices": devices.CHECKS,
}
PART_SECONDS = 540


def run_check(function: Callable[[Check], str], check: Check) -> tuple[str, str]:
    """Returns the verdict, and what was seen."""
    if time.monotonic() > check.deadline:
        return "FAILED", "its part has run out of time"
    with tempfile.TemporaryDirectory(prefix="nodelaunch-gpu-") as folder, check.closing:
        os.chdir(folder)
        try:
            return "ok", function(check)
        except Exception as error:  # The other checks are still worth their minutes.
            check.log.write(traceback.format_exc())
            return "FAILED", f"{type(error).__name__}: {error}".partition("\n")[0][:200]
        finally:
            os.chdir(ROOT)


def main() -> int:
    parser = argparse.ArgumentParser("scripts/gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu", help="for the results")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no part {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    (out := args.out.resolve()).mkdir(parents=True, exist_ok=True)
    hardware = f"{len(GPUS)} x {GPUS[0].name}" if GPUS else "no GPU, so on CPUs with gloo"
    table = [f"torch {torch.__version__}, {hardware}\n", "| part | check | | seen | s |"]
    table.append("|---|---|---|---|---|")
    captured: dict[str, object] = {}
    with (out / "jobs.log").open("w", buffering=1) as log:
        for part in args.parts or PARTS:
            deadline = time.monotonic() + PART_SECONDS
            for title, function in PARTS[part].items():
                print(f"\n===== {part}: {title}", file=log)
                began, check = time.monotonic(), Check(deadline, log, ExitStack(), {})
                verdict, seen = run_check(function, check)
                print(f"{part}: {title}: {verdict}", file=sys.stderr)
                took = time.monotonic() - began
                table.append(f"| {part} | {title} | {verdict} | {seen} | {took:.0f} |")
                if check.captured:
                    captured[title] = check.captured
                # After each check, as a rented machine may go at any moment.
                (out / "results.md").write_text("\n".join(table) + "\n")
                (out / "captured.json").write_text(json.dumps(captured))
    print(
        "", *table, f"\nThis table, the jobs' output and the captured data are in {out}", sep="\n"
    )
    return any("| FAILED |" in row for row in table)


sys.exit(main())
