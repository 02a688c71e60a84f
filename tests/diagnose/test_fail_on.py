"""--fail_on makes a line of output a failure of its rank."""

import re

import pytest

from harness import assert_refused

FLAGS = ["--fail_on=loss.*nan", "--fail_on=^Inf$"]


@pytest.mark.parametrize(
    "says",
    [
        "print('step 7 loss nan'); idle()",
        "os.write(2, b'step 7 lo'); time.sleep(0.01); os.write(2, b'ss nan\\n'); idle()",
        "print('loss 1.5\\rstep 7 loss \\x1b[31mnan\\x1b[0m\\r', end=' '); idle()",
        "print('step 7 loss nan', end='')",
        "print('step 7 loss nan'); sys.exit(3)",
    ],
)
@pytest.mark.parametrize("flags", [[], ["--redirects=3", "--log_dir=logs"]])
def test_matching_line_is_the_cause(box, says, flags):
    job = box.launch(2, f"if RANK == 1:\n    {says}", *FLAGS, *flags)
    assert job.wait() == 1 and not box.leftovers()
    assert re.search(r'rank 1 on \S+ printed .*"loss\.\*nan": "step 7 loss nan"', job.report)


def test_pattern_does_not_span_lines_or_ranks(box):
    source = "print('loss 2', 'banana', 'Info', sep='\\n')"
    assert box.launch(2, source, *FLAGS, r"--fail_on=2\sb").wait() == 0


def test_it_restarts_across_hosts(box, run):
    script = box.script("print('Inf' if (RANK, ATTEMPT) == (1, 0) else 'fine'); ATTEMPT or idle()")
    job = run("--host=node1,node2", "--nproc_per_node=1", "--max_restarts=1", *FLAGS, script)
    assert job.wait() == 0 and "rank 1 on node2 printed a line that matches" in job.err


@pytest.mark.parametrize(
    ("pattern", "said"),
    [
        ("loss(", "missing )"),
        ("nan|", "every line"),
        ("[[nan]", "a backslash"),
        ("loss[[:space:]]nan", "in place of [:space:]"),
        ("loss [^[:digit:]]", "in place of [:digit:]"),
    ],
)
def test_bad_pattern_is_refused(box, pattern, said):
    assert_refused(box, box.launch(1, "ready()", f"--fail_on={pattern}"), said)
