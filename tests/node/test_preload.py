"""A forked rank cannot be told from a fresh one."""

import pytest

from harness import TRAIN, alive, need_torch, until

PORTRAIT = """
    import atexit, ctypes, json, resource
    libc = ctypes.CDLL(None)
    libc.getenv.restype = ctypes.c_char_p
    main = sys.modules["__main__"]
    varying = ("MASTER_PORT", "NODELAUNCH_RANK_STATE", "TORCHELASTIC_ERROR_FILE")
    print(json.dumps({
        "main": [__name__, __file__, __package__, type(__loader__).__name__, str(__spec__ and __spec__.name)],
        "argv": [sys.argv, sys.orig_argv],
        "path": sys.path,
        "flags": str(sys.flags),
        "env": {k: [v, os.fsdecode(libc.getenv(os.fsencode(k)))] for k, v in os.environ.items() if k not in varying},
        "stdio": [[f.name, f.encoding, f.errors, f.isatty(), f.seekable()] for f in (sys.stdin, sys.stdout, sys.stderr)],
        "stdin": sys.stdin.read(),
        "handlers": [str(signal.getsignal(s)) for s in sorted(signal.valid_signals())],
        "status": [l for l in open("/proc/self/status") if l.startswith(("SigB", "SigI", "SigC", "Cpus", "Umask"))],
        "policy": open("/proc/self/numa_maps").read().split()[1],
        "files": [len(os.listdir("/proc/self/fd")), resource.getrlimit(resource.RLIMIT_NOFILE)],
        "leads its group": os.getpgrp() == os.getpid(),
    }, sort_keys=True))
    atexit.register(print, "atexit", RANK)
"""  # noqa: E501


def in_both_modes(box, module, *words, **options):
    jobs = []
    for preload in ([], ["--preload", module]):
        with open(box.write("input", "typed")) as stdin:
            jobs.append(box.run("--rdzv_id=x", *preload, *words, stdin=stdin, **options))
    assert "ordinary way" not in jobs[1].err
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
    assert job.status == 0 and "ordinary way" not in job.err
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
    ("module", "reason"),
    [
        ("import os; WHO = os.environ.get('RANK')", "importing heavy reads RANK"),
        (
            "import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()",
            "has started threads",
        ),
        (
            "import os; os.path.exists('marks/once') or (open('marks/once', 'w'), os._exit(9))",
            "died",
        ),
    ],
)
def test_unsafe_server_means_ordinary_starts_and_one_warning(box, module, reason):
    box.write("heavy.py", module)
    source = "import heavy; assert getattr(heavy, 'WHO', str(RANK)) == str(RANK); exit(not ATTEMPT)"
    job = box.launch(2, source, "--preload=heavy", "--max_restarts=1")
    assert job.wait() == 0
    assert reason in job.err and job.err.count("ordinary way") == 1


def test_servers_death_harms_no_rank_and_the_restart_falls_back(box):
    source = (
        "ATTEMPT or (ready(), await_mark('go'), mark(f'lived{RANK}'), await_mark('fail'), exit(1))"
    )
    job = box.launch(2, source, "--preload=json", "--max_restarts=1")
    ranks = box.ready(2)
    (server,) = (child for child in job.supervisor.children() if child.pid not in ranks)
    server.kill()
    until(lambda: not alive(server))
    box.mark("go")
    box.read("lived0"), box.read("lived1")
    box.mark("fail")
    assert job.wait() == 0 and job.err.count("the server has died") == 1


def test_module_that_fails_to_import_is_a_clear_error(box):
    job = box.launch(2, "ready()", "--preload=json,no_such_module", "--max_restarts=3")
    assert job.wait() == 2 and not box.marked("ready0") and not box.leftovers()
    assert "cannot import no_such_module: ModuleNotFoundError" in job.err
    assert "Traceback" not in job.err and "restart" not in job.err


def test_signal_ends_an_import_that_hangs(box):
    box.write("heavy.py", "from probe import *; mark('importing'); idle()")
    job = box.launch(2, "ready()", "--preload=heavy")
    box.read("importing")
    job.signal(15)
    assert job.wait() == 143 and not box.leftovers() and not box.marked("ready0")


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
    box.write("heavy.py", "from probe import *; idle()")
    job = box.launch(1, "", "--preload=heavy", "--hang_timeout=0.5")
    assert job.wait() == 124 and "imports have not ended" in job.err and not box.leftovers()
