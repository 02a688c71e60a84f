"""NCCL's victims are never the first cause. The texts are torch's and NCCL's, shortened."""

import time

import pytest

from nodelaunch.control.lastwords import last_words
from nodelaunch.diagnose.blame import blame
from nodelaunch.system.rank import RankEnd

from harness import FOREVER


def raised(error):
    return f'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n{error}\n'


def logged(text, level="E"):
    where = f"[rank1]:[{level}723 01:58:45.667329643 ProcessGroupNCCL.cpp:1743]"
    return f"{where} [PG ID 0 PG GUID 0(default_pg) Rank 1] {text}\n"


def nccl(summary, kind, last):
    head = f"torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:94, {summary}"
    return raised(f"{head}, NCCL version 2.21.5\n{kind}: failed.\nLast error:\n{last}")


FRAMES = "".join(f"frame #{n}: <unknown function> + 0x5ba8afe (in libc10.so)\n" for n in range(9))
ABORT = (
    'Fatal Python error: Aborted\n\nThread 0x7f (most recent call first):\n  File "t.py", line 1\n'
)
THROWN = "terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  "
TIMEOUT = "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2, OpType=ALLREDUCE)"
DUMP = (
    logged("Observed flight recorder dump signal from another rank via TCPStore.")
    + logged("Received a dump signal due to a collective timeout from  rank 2 and we will try")
    + logged("ProcessGroupNCCL preparing to dump debug info. Include stack trace: 1")
)
SHOULD_DUMP = (
    "[rank1]:[W624 12:52:08.296327263 TCPStore.cpp:106] [c10d] sendBytes failed on "
    "SocketImpl(fd=97, addr=[a]:50828, remote=[a]:45903): Broken pipe\n"
    f"Exception raised from sendBytes at Utils.hpp:653 (most recent call first):\n{FRAMES}\n"
) + logged('Failed to check the "should dump" flag on TCPStore, with error: Broken pipe', "W")
UNIQUE_ID = (
    "[1] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d key-value "
    "store by key '0', but store->get('0') got error: wait timeout after 600000ms"
)
VICTIMS = {
    "unique id": raised(f"torch.distributed.DistBackendError: {UNIQUE_ID}"),
    "unique id, 1.x": raised(
        "RuntimeError: [1] is setting up and retreiving ncclUniqueId from [0]"
    ),
    "aborted": nccl(
        "unhandled system error", "ncclSystemError", "Software caused connection abort"
    ),
    "opId": nccl(
        "internal error", "ncclInternalError", "Socket recv failed while polling for opId=0x7"
    ),
    "remote": nccl("remote process exited", "ncclRemoteError", "socketProgress: Connection closed"),
    "system, 1.x": raised(
        "RuntimeError: NCCL error in: x.cpp:825, unhandled system error, NCCL 2.7"
    ),
    "store, 1.x": raised("RuntimeError: Socket Timeout"),
    "reset, 1.x": raised("RuntimeError: Connection reset by peer"),
    "barrier, 1.x": raised(
        "RuntimeError: Timed out initializing process group in store based barrier"
    ),
    "watchdog": logged(TIMEOUT) + FRAMES + THROWN + TIMEOUT + "\n" + FRAMES + ABORT,
    "watchdog, 1.x": "[E ProcessGroupNCCL.cpp:414] Some NCCL operations have failed or timed out.\n"
    + THROWN
    + "stopped\n",
    "dump": DUMP + ABORT,
    "dump, with no stack": DUMP
    + logged("Terminating, due to collective timeout or exception.", "F"),
}
CULPRITS = {
    "error": raised("ValueError: mine"),
    "error, then a dump": raised("ValueError: mine") + DUMP * 4 + ABORT,
    "error, then warnings": raised("ValueError: mine") + SHOULD_DUMP * 20,
    "CUDA": logged(TIMEOUT) + THROWN + "CUDA error: illegal memory access, mine\n" + ABORT,
    "InfiniBand": nccl("unhandled system error", "ncclSystemError", "Call to ibv_reg_mr, mine"),
    "shared memory": nccl(
        "unhandled system error", "ncclSystemError", "creating shared memory segment mine"
    ),
}


def end(rank, text, code, silent_for=0.0, when=None):
    when = when or time.time()
    return RankEnd(rank, rank, "h", 10 + rank, code, when, (), text.encode(), when - silent_for)


@pytest.mark.parametrize("victim", VICTIMS)
@pytest.mark.parametrize("culprit", CULPRITS)
def test_later_culprit_comes_before_an_earlier_victim(victim, culprit):
    cause = blame([end(1, VICTIMS[victim], -6, when=100), end(0, CULPRITS[culprit], 1, when=101)])
    assert cause.rank == 0 and not cause.secondhand and "mine" in cause.error


@pytest.mark.parametrize("victim", VICTIMS)
def test_culprit_that_went_silent_a_whole_timeout_earlier(victim):
    stuck = end(0, CULPRITS["error"], None, silent_for=660)
    cause = blame([end(1, VICTIMS[victim], 1), stuck])
    assert (cause.rank, cause.status, cause.time) == (0, 1, stuck.stderr_time)
    assert "look at rank 1" in cause.notes[0]
    went_on = stuck._replace(stdout=b"step 2", stdout_time=stuck.stderr_time + 30)
    assert blame([end(1, VICTIMS[victim], 1), went_on]).secondhand


def test_abort_is_shown_with_the_reason_that_torch_logged():
    assert "collective timeout from  rank 2" in last_words(VICTIMS["dump"].encode()).text


def test_real_ranks(box):
    box.write("victim", VICTIMS["unique id"])
    source = """
        if RANK: sys.stderr.write(open("victim").read()), ready(), os._exit(1)
        await_mark("ready1")
        time.sleep(1)
        raise ValueError("mine")
    """
    job = box.launch(2, source)
    assert job.wait() == 1 and "rank 0 on" in job.report and "ValueError: mine" in job.report


def test_should_dump_warning_is_no_progress_and_buries_no_error(box):
    box.write("noise", SHOULD_DUMP)
    source = """
        import traceback
        try: raise ValueError("mine")
        except ValueError: traceback.print_exc()
        for _ in range(int(sys.argv[1])):
            os.write(2, open("noise", "rb").read())
            time.sleep(0.002)
        os._exit(1)
    """
    job = box.run(box.script(source), "100")
    assert job.status == 1 and job.err.endswith("ValueError: mine\n") and "should dump" in job.err
    flags = ["--hang_timeout=1", "--first_progress_timeout", FOREVER, "--redirects=2"]
    assert box.run(*flags, "--log_dir=logs", "train.py", "1000000").status == 124
