"""A forked rank cannot be told from a fresh one."""

import signal

import pytest

from harness import TRAIN, alive, need_torch, until, world_info
from standbys import FAILS_ONCE, PORTRAIT, install, restart

THREAD = "import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()"
IDLES = "import time; open('marks/importing', 'w'); time.sleep(280)"


def in_both_modes(box, module, *words, **options):
    jobs = []
    for preload in ([], ["--preload", module]):
        with open(box.write("input", "typed")) as stdin:
            jobs.append(box.run("--rdzv_id=x", *preload, *words, stdin=stdin, **options))
    assert "--preload: " not in jobs[1].err
    return jobs


@pytest.mark.parametrize(
    "words",
    [
        ["train.py", "a b", "${local_rank}"],
        ["-m", "train", "-x"],
        ["--bind_cores_to_rank", "train.py"],
    ],
    ids=["script", "module", "bound"],
)
def test_forked_rank_looks_like_a_fresh_one(box, words):
    box.script(PORTRAIT)
    fresh, forked = in_both_modes(box, "decimal", "--nproc=2", *words)
    assert fresh.status == forked.status == 0
    assert sorted(fresh.out.splitlines()) == sorted(forked.out.splitlines())
    assert fresh.out.count("typed") == 1 and "atexit 1" in forked.out


@pytest.mark.parametrize(
    "ending",
    ["def f(): {}[1]\nf()", "sys.exit(7)", "sys.exit('bye')", "raise KeyboardInterrupt", "(("],
)
def test_forked_rank_ends_like_a_fresh_one(box, ending):
    fresh, forked = in_both_modes(box, "decimal", "-q", box.script(ending))
    assert fresh.status == forked.status != 0
    assert fresh.err.partition("nodelaunch:")[0] == forked.err.partition("nodelaunch:")[0]


def test_forked_rank_flushes_the_files_that_it_left_open(box):
    source = """
        import ctypes
        kept = open("from-python", "w")
        kept.write("kept")
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"kept", ctypes.c_void_p(libc.fopen(b"from-c", b"w")))
        sys.exit(7)
    """
    assert box.launch(1, source, "--preload=json").wait() == 7
    assert [path.read_text() for path in box.path.glob("from-*")] == ["kept", "kept"]


def test_torch_ranks_have_their_own_random_streams_threads_and_loaders(box):
    need_torch()
    source = """
        import json, random, numpy, torch
        from torch.utils.data import DataLoader
        if __name__ == "__main__":
            drawn = [random.random(), numpy.random.rand(), torch.rand(1).item()]
            ways = ("fork", "spawn") if RANK == 0 else ()
            loaders = [DataLoader(range(9), num_workers=1, multiprocessing_context=w) for w in ways]
            sums = [sum(map(int, loader)) for loader in loaders]
            assert torch.ones(300, 300).mm(torch.ones(300, 300))[0, 0] == 300
            mark(f"dump{RANK}", json.dumps([drawn, torch.get_num_threads(), sums]))
    """
    words = ["--nproc=2", "--preload=torch,numpy.random", box.script(source)]
    job = box.run(*words, env={"OMP_NUM_THREADS": "2"})
    assert job.status == 0 and "--preload: " not in job.err
    first, second = box.dumps().values()
    assert len({*first[0], *second[0]}) == 6
    assert first[1:] == [2, [36, 36]]


def test_single_rank_with_no_thread_limit_can_be_forked(box):
    need_torch()
    source = "import torch; print(torch.get_num_threads(), torch.ones(10**6).sum().item())"
    fresh, forked = in_both_modes(box, "torch", box.script(source))
    assert fresh.out == forked.out != ""


def test_module_is_imported_once_for_all_ranks_and_restarts(box):
    box.write("heavy.py", "import os; print('importing'); os.environ['SET_ON_IMPORT'] = '1'")
    source = "import heavy; os.environ['SET_ON_IMPORT']; sys.exit(ATTEMPT < 2)"
    job = box.launch(3, source, "--preload=heavy", "--max_restarts=2")
    assert job.wait() == 0 and job.out == "importing\n"


@pytest.mark.parametrize(
    ("module", "check", "reason"),
    [
        ("WHO = os.environ.get('RANK')", "bad.WHO == str(RANK)", "reads RANK"),
        ("ENV = os.environ.copy()", "bad.ENV['RANK'] == str(RANK)", "keeps a copy of the env"),
        (THREAD, "len(os.listdir('/proc/self/task')) == 2", "starts a thread"),
        ("os.path.exists('1') or (open('1', 'w'), os._exit(9))", "1", "ends the process"),
        ("WHO = sys.argv[1]", "bad.WHO == f'--local_rank={RANK}'", "reads sys.argv"),
        (
            "import argparse as a; p = a.ArgumentParser(); p.add_argument('--local_rank')\n"
            "WHO = p.parse_args().local_rank",
            "bad.WHO == str(RANK)",
            "reads sys.argv",
        ),
        ("from sys import argv; WHO = [] + argv", "bad.WHO == sys.argv", "reads sys.argv"),
        (
            "import atexit, tempfile as t; fd, path = t.mkstemp(); os.close(fd)\n"
            "atexit.register(os.unlink, path)",
            "open(bad.path, 'a').tell() == 0 and open(bad.path, 'a').write('x')",
            "which the ranks would share",
        ),
        ("file = open('good.py', 'rb', 0)", "bad.file.read(5) == b'print'", "good.py open"),
        (
            "import tempfile; folder = tempfile.TemporaryDirectory()",
            "not os.mkdir(bad.folder.name + '/mine')",
            "makes a temporary folder",
        ),
        (
            "import subprocess; child = subprocess.Popen(['sleep', '200'])",
            "bad.child.poll() is None and not bad.child.kill()",
            "starts a process",
        ),
    ],
)
def test_module_that_cannot_be_shared_costs_only_itself(box, module, check, reason):
    box.write("bad.py", f"import os, sys\n{module}")
    box.write("good.py", "print('good')")
    box.write("last.py", "print('last')")
    script = box.script(f"import good, bad, last; assert {check}")
    job = box.run(f"--world_info={world_info({'a': [0, 1]})}", "--preload=good,bad,last", script)
    assert job.status == 0 and job.out == "good\nlast\n" and not box.leftovers()
    assert job.err.count("--preload: importing bad ") == 1 and reason in job.err


def test_module_that_keeps_sys_argv_for_later_has_its_own_ranks(box):
    box.write("keeps.py", "from sys import argv")
    script = box.script("import keeps; assert keeps.argv == sys.argv")
    assert (
        box.run(f"--world_info={world_info({'a': [0, 1]})}", "--preload=keeps", script).status == 0
    )


def test_module_sees_its_own_ranks_devices(box):
    box.write("bad.py", "import os; SEEN = os.environ.get('CUDA_VISIBLE_DEVICES')")
    flags = ["--preload=bad", "--virtual_local_rank"]
    job = box.launch(2, "import bad; print(bad.SEEN)", *flags, env={"CUDA_VISIBLE_DEVICES": "4,5"})
    assert job.wait() == 0 and sorted(job.out.split()) == ["4", "5"]


@pytest.mark.parametrize("hazard", ["import os; WHO = os.environ['RANK']", THREAD])
def test_package_that_cannot_be_shared_is_left_whole_to_each_rank(box, hazard):
    box.write("big/__init__.py", "from big import bad; print('finished')")
    box.write("big/bad.py", hazard)
    box.write("needs_big.py", "from big import bad")
    box.write("good.py", "print('good')")
    source = "import good, needs_big as n; assert getattr(n.bad, 'WHO', str(RANK)) == str(RANK)"
    job = box.launch(2, source, "--preload=big,needs_big,good")
    assert job.wait() == 0 and job.out.split() == ["good", "finished", "finished"]
    assert "importing big " in job.err and "importing needs_big " in job.err


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP])
def test_dead_or_stuck_server_harms_no_rank_and_is_replaced(box, signum):
    box.write("heavy.py", "print('importing')")
    job = box.launch(
        2, "import heavy" + FAILS_ONCE, "--preload=heavy", "--max_restarts=1", "--no_standby"
    )
    ranks = box.ready(2)
    (server,) = (child for child in job.supervisor.children() if child.pid not in ranks)
    server.send_signal(signum)
    job.await_text("importing", 2)
    until(lambda: not alive(server))
    assert all(map(alive, ranks)) and "another takes its place" in job.err
    box.mark("fail")
    assert job.wait() == 0 and job.out.count("importing") == 2


def test_server_that_stops_answering_at_a_restart_means_a_cold_start(box):
    source = "ATTEMPT and mark(f'again{RANK}')" + FAILS_ONCE
    job = box.launch(1, source, "--preload=json", "--max_restarts=1", "--no_standby")
    ranks = box.ready(1)
    (server,) = (child for child in job.supervisor.children() if child.pid not in ranks)
    until(server.children)[0].suspend()  # its go-between, which the supervisor cannot see
    box.mark("fail")
    assert job.wait() == 0 and "does not answer" in job.err and box.marked("again0")
    assert not box.leftovers()


def test_forked_standby_imports_what_the_list_lacks(box):
    install(box, peft="")
    box.write("heavy.py", "print('importing')")
    source = "import heavy, peft" + FAILS_ONCE + "print(peft.EARLY)"
    job = restart(box, box.launch(1, source, "--preload=heavy", "--max_restarts=1"))
    assert job.out == "importing\nTrue\n"


def test_module_that_fails_to_import_is_a_clear_error(box):
    job = box.launch(2, "ready()", "--preload=json,no_such_module", "--max_restarts=3")
    assert job.wait() == 2 and not box.marked("ready0") and not box.leftovers()
    assert "cannot import no_such_module: ModuleNotFoundError" in job.err
    assert "Traceback" not in job.err and "restart" not in job.err


def test_signal_ends_an_import_that_hangs(box):
    box.write("heavy.py", IDLES)
    job = box.launch(2, "ready()", "--preload=heavy")
    box.read("importing")
    job.signal(15)
    assert job.wait() == 143 and not box.leftovers() and not box.marked("ready0")


@pytest.mark.slow
def test_killed_training_resumes_to_the_same_weights(box):
    need_torch()
    words = ["--nproc=3", "--max_restarts=1", "--preload=torch", TRAIN, "--steps=40"]
    calm = box.run(*words)
    killed = box.run(*words, "--checkpoint=lm.pt", "--crash_at=30")
    assert calm.status == killed.status == 0
    assert "rank 2 on" in killed.report and "from step 20" in killed.out
    assert calm.out.splitlines()[-1] == killed.out.splitlines()[-1]
    assert calm.out.splitlines()[-1].startswith("weights ")


def test_hang_timeout_covers_the_imports(box):
    box.write("heavy.py", IDLES)
    job = box.launch(1, "", "--preload=heavy", "--hang_timeout=0.5")
    assert job.wait() == 124 and "imports have not ended" in job.err and not box.leftovers()
