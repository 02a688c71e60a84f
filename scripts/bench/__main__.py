"""Measures nodelaunch beside its peers, in interleaved runs.

    python scripts/bench [--runs N] [SUITE ...]

Results are printed as Markdown and kept in build/bench/.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import PYTHON, ROOT
from plot import draw

SUITES = (
    "launch",
    "planning",
    "relay",
    "blame",
    "diagnosis",
    "awkward",
    "watching",
    "recovery",
    "failures",
    "restart",
    "preload",
    "snapshots",
    "sharded",
    "pacing",
    "goodput",
    "lostnodes",
    "scale",
    "elastic",
    "rendezvous",
    "hosts",
    "supervision",
    "report",
)


def shown(figure: float) -> str:
    return f"{figure:.3g}" if figure < 100 else f"{figure:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no suite {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    if Path(sys.prefix) != ROOT / ".venv":
        for part in ("dev", "peers"):
            subprocess.run([ROOT / "scripts/setup", part], check=True)
        os.execv(PYTHON, [PYTHON, *sys.argv])

    # As after a real installation.
    subprocess.run([PYTHON, "-m", "compileall", "-q", ROOT / "nodelaunch"], check=True)
    results = ROOT / "build/bench"
    results.mkdir(parents=True, exist_ok=True)
    for name in args.suites or SUITES:
        with tempfile.TemporaryDirectory(prefix="nodelaunch-bench-") as work:
            os.chdir(work)
            rows = importlib.import_module(name).run(args.runs)
            os.chdir(ROOT)
        (results / f"{name}.json").write_text(json.dumps(rows, indent=1))
        if name == "recovery":
            draw(rows)
        columns = list(dict.fromkeys(column for row in rows.values() for column in row))
        print(f"\n| {name} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
        for title, row in rows.items():
            cells = (shown(row[column]) if column in row else "" for column in columns)
            print(f"| {title} | {' | '.join(cells)} |", flush=True)


main()
