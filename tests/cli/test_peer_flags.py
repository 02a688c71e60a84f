"""Every flag of the other launchers is known here, and has its line in the migration guide."""

import re

import pytest

from nodelaunch.spec.commandflags import RunSpec
from nodelaunch.spec.flags import Spec

from harness import PEER_TORCH, ROOT, need, need_torch

GUIDE = (ROOT / "docs/migrating.md").read_text()


def assert_covered(flags, kind, heading):
    ours = set(kind.spellings())
    theirs = {flag[:2] + flag[2:].replace("-", "_") for flag in flags} - {"-h", "--help"}
    assert len(theirs) > 10 and theirs - {"--print_completion"} <= ours
    section = GUIDE.partition(f"## From `{heading}`")[2].partition("\n## ")[0]
    listed = re.findall(r"--\w+", " ".join(re.findall(r"(?m)^\| `-[^|]*", section)))
    assert {flag for flag in theirs if flag.startswith("--")} <= set(listed)


def test_torchrun():
    need_torch(PEER_TORCH)
    from torch.distributed.run import get_args_parser

    flags = [flag for action in get_args_parser()._actions for flag in action.option_strings]
    assert_covered(flags, Spec, "torchrun")


@pytest.mark.parametrize(
    ("module", "kind", "heading"),
    [("launch", Spec, "python -m deepspeed.launcher.launch"), ("runner", RunSpec, "deepspeed")],
)
def test_deepspeed(module, kind, heading):
    found = list(ROOT.glob(f".venv-peers/lib/*/site-packages/deepspeed/launcher/{module}.py"))
    need(found, "DeepSpeed (scripts/setup peers)")
    calls = re.findall(r"add_argument\(((?:\s*\"-[^\"]*\",)+)", found[0].read_text())
    assert_covered(re.findall(r"-[-\w]+", " ".join(calls)), kind, heading)
