"""Log files, prefixes, filters, terminals and full disks."""

import hashlib
import json
import os
import random
import re
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from harness import LAUNCHER, PEER_TORCH, free_port, need_root, need_torch
from terminal import Terminal

BOTH = "print('out', RANK); print('err', RANK, file=sys.stderr)"


def layout(folder):
    (job,) = folder.iterdir()
    assert job.name.startswith("name_")
    files = (path for path in job.glob("attempt_*/**/*") if path.is_file())
    return {str(path.relative_to(job)): sorted(path.read_text().splitlines()) for path in files}


def test_files_and_console_match_torchruns(box):
    need_torch(PEER_TORCH)
    flags = ["--nproc-per-node=3", "--rdzv-id=name", "--rdzv-backend=c10d", "-r", "0:1", "-t1:3"]
    flags += ["--rdzv-endpoint=localhost:0", "--duplicate-stdout-filters=t 1,none"]
    script = box.script(BOTH)
    ours = box.run(*flags, "--log-dir=ours", script)
    theirs = box.spawn(
        [sys.executable, "-m", "torch.distributed.run", *flags, "--log-dir=t", script]
    )
    assert ours.status == theirs.wait() == 0
    assert layout(box.path / "ours") == layout(box.path / "t")
    assert sorted(ours.out.splitlines()) == sorted(theirs.out.splitlines())
    assert "[default1]:out 1" in ours.out


def test_log_dir_alone_keeps_everything_and_leaves_the_console_as_it_is(box):
    job = box.launch(1, BOTH, "--log_dir=logs", "--rdzv_id=name")
    assert job.wait() == 0 and job.out == "out 0\n"
    assert layout(box.path / "logs") == {
        "attempt_0/0/stdout.log": ["out 0"],
        "attempt_0/0/stderr.log": ["err 0"],
    }


def test_bare_tee_before_the_script_means_both_streams(box):
    job = box.run("--log_dir", "logs", "--tee", box.script(BOTH))
    assert job.out == "[default0]:out 0\n" and "[default0]:err 0" in job.err


@pytest.mark.parametrize(
    "flag", ["--log_prefix=${time} ${host}", "--log-line-prefix-template=${time} ${hostname}"]
)
def test_prefix_has_host_global_rank_and_time(box, flag):
    flags = ["--nnodes=2", "--node_rank=1", f"{flag}/$rank| "]
    job = box.launch(1, "print('a\\n\\nb')", *flags)
    assert job.wait() == 0
    prefix = rf"\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d {socket.gethostname()}/1\| "
    assert re.fullmatch(f"{prefix}a\n{prefix}\n{prefix}b\n", job.out)


@pytest.mark.parametrize("flag", ["--ranks_filter", "--local_ranks_filter"])
def test_filter_never_hides_a_failed_ranks_error(box, flag):
    source = "print('out', RANK); await_all()\nif RANK == 1: raise OSError('hidden')\nidle()"
    job = box.launch(4, source, flag, "0,last")
    assert job.wait() == 1
    assert sorted(job.out.splitlines()) == ["out 0", "out 3"]
    assert "OSError: hidden" in job.report


@pytest.mark.parametrize("keep", [None, 2])
def test_logs_rotate_at_line_ends(box, keep):
    flags = [
        "--log_dir=logs",
        "-r3",
        "--log_max_size=10K",
        *([f"--log_keep={keep}"] if keep else []),
    ]
    assert box.launch(1, "for n in range(20_000): print(n)", *flags).wait() == 0
    (current,) = box.path.glob("logs/*/attempt_0/0/stdout.log")
    older = sorted(current.parent.glob("stdout.log.*"), key=lambda path: int(path.suffix[1:]))
    pieces = [path.read_text() for path in [*older, current]]
    assert all(piece.endswith("\n") and len(piece) < 10_250 for piece in pieces)
    numbers = list(map(int, "".join(pieces).split()))
    assert numbers == list(range(numbers[0] if keep else 0, 20_000))
    assert len(older) == (keep or 10)


def test_binary_output_is_unchanged(box):
    source = "import random; open(1, 'wb').write(random.Random(1).randbytes(300_000) * 10)"
    job = box.launch(1, source, "--log_dir=logs")
    assert job.wait() == 0
    (log,) = box.path.glob("logs/*/attempt_0/0/stdout.log")
    assert job.raw == log.read_bytes() == random.Random(1).randbytes(300_000) * 10


def test_gigabyte_line_passes_in_constant_memory(box):
    source = "for _ in range(1024): os.write(1, b'x' * (1 << 20))\nawait_mark('go')"
    job = box.launch(1, source, "--log_prefix=> ", stdout=subprocess.PIPE)
    received, expected = hashlib.md5(job.process.stdout.read(2)), hashlib.md5(b"> ")
    for _ in range(1024):
        received.update(job.process.stdout.read(1 << 20))
        expected.update(b"x" * (1 << 20))
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{job.supervisor.pid}/status").read_text())
    box.mark("go")
    assert job.wait() == 0
    assert received.digest() == expected.digest() and int(peak[1]) < 64 << 10


def test_full_disk_loses_nothing_and_the_job_goes_on(box):
    need_root()
    (box.path / "logs").mkdir()
    mount = 'mount -t tmpfs -o size=64k tmpfs logs && "$@"; s=$?; cat logs/*/*/0/stdout.log >kept'
    via = ["unshare", "--mount", "sh", "-c", mount + "; exit $s", "-"]
    job = box.launch(1, "for n in range(50_000): print(n)", "--log_dir=logs", "-r3", via=via)
    assert job.wait() == 0
    assert job.err.count("No space left on device") == 1
    kept = (box.path / "kept").read_text()
    assert kept and kept + job.out == "".join(f"{n}\n" for n in range(50_000))


def test_lines_that_no_file_takes_stay_whole(box):
    need_root()
    (box.path / "logs").mkdir()
    via = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=4k tmpfs logs && "$@"', "-"]
    source = """
        lines = "".join(f"{RANK}:{n}\\n" for n in range(30_000)).encode() + b"no end"
        for start in range(0, len(lines), 1001):
            os.write(1, lines[start : start + 1001])
    """
    job = box.launch(3, source, "--log_dir=logs", "-r3", via=via)
    assert job.wait() == 0
    lines = job.out.splitlines()
    # The file's one page may have taken the first lines of a rank.
    assert {f"{rank}:{n}" for rank in range(3) for n in range(1000, 30_000)} <= set(lines)
    assert lines.count("no end") == 3 and "" not in lines


def test_console_on_a_full_disk_does_not_end_the_job(box):
    with open("/dev/full", "w") as full:
        job = box.launch(1, "print('x' * 10_000_000); mark('done')", stdout=full)
    assert job.wait() == 0 and box.marked("done")


def test_one_chosen_rank_has_stdin(box):
    job = box.launch(3, "print(RANK, sys.stdin.read())", "--stdin_rank=1", stdin=subprocess.PIPE)
    job.process.communicate(b"typed")
    assert sorted(job.out.splitlines()) == ["0 ", "1 typed", "2 "]


def visible(screen):
    """The lines that a terminal would end up showing."""
    lines = []
    for written in re.sub(r"\x1b\[[0-9;?]*[mhl]", "", screen).split("\n"):
        line = ""
        for part in written.split("\r"):
            line = part[3:] if part.startswith("\x1b[K") else part + line[len(part) :]
        lines.append(line.rstrip())
    return lines


def type_command(box, terminal, *words):
    terminal.type(shlex.join([*LAUNCHER, *box.flags, *words]) + "; echo status=$?\n")


def test_progress_bar_stays_live_and_tears_no_line(box):
    source = """
        if RANK == 0:
            from tqdm import tqdm
            for step in tqdm(range(3), mininterval=0, bar_format="bar {n}/3"):
                await_mark(f"go{step}")
        else:
            await_mark("speak")
            print("a whole line")
    """
    with Terminal(box) as terminal:
        type_command(box, terminal, "--nproc=2", "--log_prefix=${rank}> ", box.script(source))
        box.mark("go0")
        terminal.expect("bar 1/3")
        box.mark("speak")
        terminal.expect("a whole line")
        terminal.expect("bar 1/3")  # drawn again, below it
        box.mark("go1"), box.mark("go2")
        terminal.expect("status=0")
    shown = [line for line in visible(terminal.screen) if re.match(r"\d> ", line)]
    assert shown == ["1> a whole line", "0> bar 3/3"]


@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_only_on_a_terminal_that_wants_it(box, no_color):
    script = box.script("sys.exit(3)")
    assert "\x1b" not in box.run(script).err
    with Terminal(box, {"NO_COLOR": no_color}) as terminal:
        type_command(box, terminal, script)
        terminal.expect("status=3")
    assert ("\x1b[31mnodelaunch:" in terminal.screen) == (not no_color)


def test_breakpoint_has_line_editing_on_the_chosen_rank(box):
    script = box.script("value = 1000 + RANK\nbreakpoint()\nmark(f'done{RANK}')")
    with Terminal(box) as terminal:
        type_command(box, terminal, "--nproc=2", "--stdin_rank=1", script)
        terminal.expect("(Pdb) ")
        terminal.type("value * 2\x01p \n")  # Ctrl-A moves to the start of the line
        terminal.expect("2002")
        terminal.expect("(Pdb) ")
        terminal.type("\x10 + 1\n")  # and Ctrl-P brings it back
        terminal.expect("2003")
        terminal.expect("(Pdb) ")
        terminal.type("c\n")
        terminal.expect("status=0")
    assert box.marked("done0") and box.marked("done1")


def test_record_has_plan_starts_exits_cause_and_usage(box):
    source = "held = b'x' * (50 << 20); await_all()\nsys.exit(3) if RANK else idle()"
    assert box.launch(2, source, "--log_dir=logs").wait() == 3
    (folder,) = (box.path / "logs").iterdir()
    events = [json.loads(line) for line in (folder / "events.jsonl").read_text().splitlines()]
    assert [event["event"] for event in events] == ["plan", "start", "start", "exit", "exit", "end"]
    assert events[0]["ranks"][1]["env"]["RANK"] == "1"
    result = json.loads((folder / "result.json").read_text())
    assert (result["version"], result["status"], result["cause"]["rank"]) == (1, 3, 1)
    stopped, failed = result["attempts"][0]["ranks"]
    assert (stopped["signal"], stopped["signals_sent"]) == ("SIGTERM", ["SIGTERM"])
    assert failed["peak_memory_bytes"] > 50 << 20 and failed["cpu_seconds"] > 0


def test_nodes_can_share_a_log_folder(box):
    flags = ["--nnodes=2", f"--master_port={free_port()}", "--log_dir=logs", box.script(BOTH)]
    jobs = [box.start(f"--node_rank={node}", *flags) for node in (0, 1)]
    assert [job.wait() for job in jobs] == [0, 0]
    logs = box.path.glob("logs/*/attempt_0/0/stdout.log")
    assert sorted(log.read_text() for log in logs) == ["out 0\n", "out 1\n"]


def test_secrets_reach_neither_the_report_nor_the_record(box):
    env = {"HF_TOKEN": "hf_abcdef123456", "DATABASE_URL": "postgres://ann:s3cretpass@db/x"}
    script = box.script("raise ValueError(os.environ['HF_TOKEN'] + os.environ['DATABASE_URL'])")
    job = box.run("--log_dir=logs", script, "--token=hf_abcdef123456", env=env)
    written = job.report + "".join(path.read_text() for path in box.path.glob("logs/*/*.json*"))
    assert "<HF_TOKEN>" in job.report
    assert "hf_abcdef123456" not in written and "s3cretpass" not in written


def test_frozen_log_file_leaves_the_job_stoppable(box):
    source = "ready(); await_mark('go'); ATTEMPT or sys.exit(1); print('still here'); idle()"
    job = box.launch(1, source, "--log_dir=logs", "--tee=3", "--max_restarts=1")
    box.ready(1)
    (folder,) = box.path.glob("logs/*")
    (folder / "attempt_1/0").mkdir(parents=True)
    os.mkfifo(folder / "attempt_1/0/stdout.log")  # to open it blocks, as on a dead server
    box.mark("go")
    job.await_text("still here")
    job.signal(signal.SIGTERM)
    assert job.wait() == 143 and "their file system does not answer" in job.err
    assert not box.leftovers()
