"""Compile caches follow the job, and a rank that is killed while compiling leaves no trap."""

import fcntl
import hashlib
import os
import stat
import sys
from pathlib import Path

import pytest

from nodelaunch.control.cachemessages import CacheOffer, Fetch
from nodelaunch.warm import cachefiles, cachehelper

from cluster import Cluster
from harness import PEER_TORCH, need_program, need_root, need_torch, until
from standbys import events


@pytest.fixture
def caches(tmp_path, monkeypatch):
    """Returns the archive of one node's cache, and the folder that another node's will be in."""
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"
    for name in ("ab/graph.py", "ab/kernel.cpp", "ab/.half", "locks/x.lock", "ab/cut.so"):
        (theirs / name).parent.mkdir(parents=True, exist_ok=True)
        (theirs / name).write_text(name)
    (theirs / "ab/link.py").symlink_to("/etc/passwd")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(theirs))
    folders = {"inductor": str(theirs)}
    archive = tmp_path / "cache.tgz"
    archive.write_bytes(cachefiles.pack(folders, cachefiles.choose_entries(folders)))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(ours))
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    return CacheOffer(0, cachefiles.describe_machine(), digest, path=str(archive)), ours


def fetch(offer):
    told = []
    cachehelper.fetch(Fetch((offer,)), told.append)
    return told[0]


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_only_whole_entries_arrive_and_only_for_their_owner(caches):
    offer, ours = caches
    assert fetch(offer).files == 2 and files_in(ours) == ["ab/graph.py", "ab/kernel.cpp"]
    assert stat.S_IMODE(ours.stat().st_mode) == 0o700


def test_entry_that_a_node_has_is_left_alone(caches):
    offer, ours = caches
    (ours / "ab").mkdir(parents=True)
    (ours / "ab/graph.py").write_text("its own")
    assert fetch(offer).files == 1 and (ours / "ab/graph.py").read_text() == "its own"


def test_damaged_archive_adds_nothing(caches):
    offer, ours = caches
    Path(offer.path).write_bytes(Path(offer.path).read_bytes()[:-20])
    assert fetch(offer).problem == "it is damaged" and not ours.exists()


def test_code_for_another_cpu_is_not_taken(caches):
    offer, ours = caches
    assert "another kind of CPU" in fetch(offer._replace(machine="0")).problem
    assert not ours.exists()


def test_folder_of_another_user_is_not_filled(caches):
    need_root()
    offer, ours = caches
    ours.mkdir()
    os.chown(ours, 65534, 65534)
    assert "belongs to another user" in fetch(offer).problem and not files_in(ours)


def test_entries_that_were_last_used_fill_the_bound(tmp_path):
    for age, name in enumerate(["new", "older", "oldest"]):
        with (tmp_path / name).open("wb") as file:
            file.truncate(cachefiles.MOST_BYTES // 2)
        os.utime(tmp_path / name, (1000 - age, 1000 - age))
    chosen = cachefiles.choose_entries({"inductor": str(tmp_path)})
    assert [entry.name for entry in chosen] == ["older", "new"]


def test_unfinished_library_goes_unless_another_job_is_building_it(tmp_path):
    whole = Path(sys.executable).resolve().read_bytes()
    (tmp_path / "ab").mkdir(), (tmp_path / "locks").mkdir()
    for name, content in (("whole", whole), ("cut", whole[:-9]), ("empty", b""), ("busy", b"")):
        (tmp_path / f"ab/{name}.main.so").write_bytes(content)
    with (tmp_path / "locks/busy.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        cachefiles.remove_unfinished(str(tmp_path), since=0)
    assert files_in(tmp_path / "ab") == ["busy.main.so", "whole.main.so"]


def test_rank_that_is_killed_while_it_builds_leaves_no_lock_and_no_half_file(box):
    need_torch(PEER_TORCH)
    source = """
        from torch._inductor import codecache
        from torch.utils.file_baton import FileBaton
        library = codecache.write("int f();", "cpp")[1].replace(".cpp", ".so")
        print(FileBaton("lock").try_acquire(), FileBaton("theirs").try_acquire())
        print(os.path.exists(library), flush=True)
        open(library, "w").close()
        ATTEMPT or os.kill(os.getpid(), signal.SIGKILL)
    """
    box.write("theirs", "")  # The lock of another job.
    env = {"TORCHINDUCTOR_CACHE_DIR": str(box.path / "cache")}
    job = box.launch(1, source, "--max_restarts=1", "--no_standby", env=env)
    assert job.wait() == 0 and job.out.split() == ["True", "False", "False"] * 2


@pytest.mark.slow
def test_spare_runs_the_jobs_kernels_without_compiling_them(box, cluster, tmp_path):
    need_torch(PEER_TORCH), need_program("g++")
    source = """
        import socket, torch
        from torch._dynamo.utils import counters
        result = torch.compile(lambda x: (x.sin() + 1).sum())(torch.zeros(64)).item()
        print(result, "hits", counters["inductor"]["fxgraph_cache_hit"])
        ready(); ATTEMPT or socket.gethostname() != "node1" or idle()
    """
    # The testbed's hosts share a disk, so each gets a folder of its own. Inductor cannot build
    # in the box, whose name has quotes.
    own_cache = f"export TORCHINDUCTOR_CACHE_DIR={tmp_path}/cache-$(hostname)"
    flags = ["--host=node1,node2", "--nnodes=1", "--nproc_per_node=1", "--max_restarts=1"]
    flags += ["--venv_script", box.write("own.sh", own_cache), "--log_dir=logs"]
    job = box.start("run", *flags, box.script(source), via=cluster.on("login"))
    until(lambda: box.marked("ready0") or not job.running, patience=250)
    built = {path.name: path.read_bytes() for path in tmp_path.glob("cache-node1/*/*.so")}

    def arrived():
        return {path.name: path.stat().st_mtime for path in tmp_path.glob("cache-node2/*/*.so")}

    until(lambda: arrived().keys() >= built.keys() and list(tmp_path.glob("cache-node2/fxgraph/*")))
    before = arrived()
    assert until(lambda: events(box, "compile_cache"))[0]["files"]
    assert box.run("drain", "logs", "node1", via=cluster.on("login")).status == 0
    assert job.wait() == 0 and job.out == "node1: 64.0 hits 0\nnode2: 64.0 hits 1\n"
    assert built and all(arrived()[name] == before[name] for name in built)


@pytest.mark.slow
def test_requeued_job_finds_its_cache_and_a_finished_one_leaves_none(box):
    need_torch(PEER_TORCH)
    source = """
        on(signal.SIGUSR1, sys.exit)
        from torch._inductor import codecache
        if "SLURM_RESTART_COUNT" not in os.environ:
            mark("entry", os.path.relpath(codecache.write("kernel", "py")[1], "cache-0")); idle()
        entry = "cache-1/" + open(MARKS + "/entry").read()
        while not os.path.exists(entry): time.sleep(0.05)
        codecache.write("another", "py"); mark("found", open(entry).read()); await_mark("done")
    """
    own_cache = "--setup=export TORCHINDUCTOR_CACHE_DIR=$PWD/cache-${SLURM_RESTART_COUNT:-0}"

    def archives():
        return list(box.path.glob("nodelaunch-jobs/*/**/*.tgz"))

    with Cluster(1, slurm=True) as cluster:
        login = cluster.on("login")
        flags = ["--requeue=1", "--nproc_per_node=1", own_cache]
        assert box.run("submit", *flags, box.script(source), via=login).status == 0
        (first,) = until(archives)
        assert stat.S_IMODE(first.stat().st_mode) == 0o600
        cluster.output("login", "scancel", "--batch", "--signal=USR1", "1")
        assert box.read("found") == "kernel"
        until(lambda: set(archives()) - {first})
        box.mark("done")
        assert box.run("wait", "1", via=login).status == 0 and not archives()
