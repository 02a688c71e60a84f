"""`run` over ssh behaves like one local job."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from cluster import await_nothing_left, processes_in
from harness import LAUNCHER, alive, assert_refused, until
from standbys import FAILS_ONCE, events, install

IDLES = "daemon(f'daemon{RANK}'); ready(); idle()"


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_reaches_every_rank_and_leaves_nothing(box, run, signum):
    source = "for s in (2, 15): on(s, lambda: (mark(f'saved{RANK}'), sys.exit()))\n"
    job = run(box.script(source + "on(10, lambda: mark(f'warned{RANK}'))\n" + IDLES))
    box.ready(4)
    job.signal(signal.SIGUSR1)
    assert all(box.read(f"warned{rank}") for rank in range(4))
    job.signal(signum)
    assert job.wait() == (-9 if signum == 9 else 128 + signum)
    await_nothing_left(box)
    assert all(box.marked(f"saved{rank}") for rank in range(4))


def test_all_problems_are_reported_together_before_any_rank_starts(box, run_destructively):
    run = run_destructively
    box.write("hosts", "node1 slots=1\nnode2 slots=1\nnode3 slots=1\nnowhere slots=1\n")
    run.cluster.control("cut", "node3")
    script = box.script("ready()", "code/train.py")
    run.cluster.output("node2", "mount", "-t", "tmpfs", "tmpfs", box.path / "code")
    job = run("--connect_timeout=5", script)
    assert job.wait() == 125 and not box.marked("ready0")
    assert "waiting for node3" in job.err and "because of 3 of the 4 hosts" in job.err
    assert re.search("node2: the script .* does not exist", job.err)
    assert "node3: no answer in 5 s" in job.err and "Could not resolve hostname nowhere" in job.err
    await_nothing_left(box)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--python=/no/python"], "name the host's own with --python"),
        (["--workdir=/no/folder"], "cannot enter"),
        (["--venv_script=missing.sh"], "--venv_script ./missing.sh failed"),
        (["--launcher_args=-o GlobalKnownHostsFile=/dev/null"], "connect once by hand"),
        (["--ssh_port=2222"], "port 2222: Connection refused"),
        (["--log_dir=/proc/logs"], "cannot write"),
    ],
)
def test_like_problems_are_folded(box, run, flags, said):
    job = run(*flags, box.script("ready()"))
    assert job.wait() in (2, 125) and not box.marked("ready0")
    assert re.search(f"node1, node2, node3: .*{re.escape(said)}", job.err)


def test_install_that_cannot_work_with_ours_says_so(box, run):
    shim = "import sys, nodelaunch.control.codec as codec\n"
    shim += "del sys.argv[:2]; codec.VERSION = 99; exec(sys.argv[0])"
    python = box.write("python", f"#!{sys.executable}\n{shim}\n", 0o755)
    job = run(f"--python={python}", box.script("ready()"))
    assert job.wait() == 2 and "install the same version everywhere" in job.err


def test_host_that_lacks_one_of_our_flags_says_so(box, run):
    shim = "import sys, nodelaunch.spec.flags as spec\n"
    shim += "del sys.argv[:2], spec.Spec.linger; exec(sys.argv[0])"
    python = box.write("python", f"#!{sys.executable}\n{shim}\n", 0o755)
    job = run(f"--python={python}", "--linger=1", box.script("ready()"))
    assert job.wait() == 2 and "has no flag --linger; install the same version" in job.err


def test_save_pid_alone_names_the_file_after_the_command(box, run):
    job = run("--save_pid", box.script("ready(); idle()"), hosts=("-host", "node1"))
    box.ready(1)
    agent = int(Path(f"/tmp/{job.pid}.deepspeed").read_text())
    assert agent in [process.pid for process in processes_in(box)]
    os.kill(agent, signal.SIGTERM)
    assert job.wait() == 143 and not os.path.exists(f"/tmp/{job.pid}.deepspeed")


def test_environment_files_activation_and_chatty_shells(box, run):
    box.write("home/.deepspeed_env", "A=1\nB=home\n")
    box.write(".deepspeed_env", "B=$FROM_VENV:~\nMASTER_ADDR=stale\n")
    box.write("act.sh", "echo welcome; printf 'no newline'; export FROM_VENV=$(hostname)\n")
    chatty = box.write(
        "python", f'#!/bin/sh\nprintf "banner\\n@nl@ junk"\nexec {sys.executable} "$@"\n', 0o755
    )
    flags = ["--venv_script=act.sh", f"--python={chatty}", "--env=C=3", "--nproc_per_node=1"]
    job = run(*flags, box.script("dump()"), env={"HOME": str(box.path / "home")})
    assert job.wait() == 0 and job.out == ""
    last = box.dumps()[2]
    assert last["argv"][1:] == [] and last["env"]["MASTER_ADDR"] == "10.77.0.1"
    assert [last["env"][name] for name in "ABC"] == ["1", f"node3:{run.cluster.folder}/home", "3"]
    assert last["env"]["PATH"].startswith(str(Path(sys.executable).parent))


def test_bare_hosts_are_asked_for_their_gpus(box, run):
    box.write(
        "act.sh", "test $(hostname) = node1 && ids=4,6 || ids=3; export CUDA_VISIBLE_DEVICES=$ids"
    )
    words = ["--venv_script=act.sh", "--dry_run", box.script("")]
    job = run(*words, hosts=["--host", "node[1-2]"])
    assert job.wait() == 0
    assert [row.split()[:3] for row in job.out.splitlines()[1:]] == [
        ["0", "node1", "4"],
        ["1", "node1", "6"],
        ["2", "node2", "3"],
    ]


def test_ssh_aliases_jump_hosts_and_unreachable_addresses(box, run_destructively):
    run = run_destructively
    config = "Host first\nHostName node1\n"
    config += "Host second\nHostName node2\nProxyJump node3\nHost *\nInclude /etc/ssh/ssh_config\n"
    Path(run.cluster.folder, "config").write_text(config)
    flags = [f"--launcher_args=-F {run.cluster.folder}/config", box.script("dump()")]
    hosts = ["--host", "first:1,second:1"]
    assert run("--master_addr=first", *flags, hosts=hosts).wait() == 0
    assert box.dumps()[1]["env"]["MASTER_ADDR"] == "node1"
    # Now the master's own name for itself is an address that no other host can reach.
    run.cluster.output("node1", "ip", "addr", "add", "10.78.0.1/24", "dev", "lo")
    run.cluster.output(
        "node1", "mount", "--bind", box.write("names", "10.78.0.1 first\n"), "/etc/hosts"
    )
    assert run(*flags, hosts=hosts).wait() == 0
    assert box.dumps()[1]["env"]["MASTER_ADDR"] == "10.77.0.1"


def test_connections_are_limited_but_not_sessions(box, run):
    assert run("--connect_limit=1", box.script("await_all()")).wait() == 0


@pytest.mark.slow
def test_short_outage_is_survived_and_a_long_one_stops_both_sides(box, run_destructively):
    run = run_destructively
    job = run("--lost_timeout=10", box.script(IDLES))
    ranks = box.ready(4)
    run.cluster.control("cut", "node2")
    job.await_text("node2 has been silent")
    run.cluster.control("heal", "node2")
    job.await_text("node2 answers again")
    assert all(map(alive, ranks))
    run.cluster.control("cut", "node2")
    assert job.wait() == 125
    assert "node2 is lost: silent for 10 s" in job.err and "node2: lost" in job.err
    await_nothing_left(box)


def test_restart_and_loss_of_a_host_in_elastic_mode(box, run_destructively):
    source = """
        size = os.environ["WORLD_SIZE"]
        mark(f"{ATTEMPT}-{size}-{RANK}")
        if not ATTEMPT and RANK == 3: raise KeyError("once")
        size == "3" or idle()
    """
    flags = ["--nnodes=2:3", "--max_restarts=1", "--lost_timeout=12"]
    flags += ["--rdzv_conf=keep_alive_interval=0.5,last_call_timeout=10"]
    job = run_destructively(*flags, box.script(source))
    box.read("1-4-3")
    run_destructively.cluster.control("crash", "node3")
    assert job.wait() == 0
    assert job.err.count("nodelaunch: first failure") == 1 and "node3 is lost" in job.err
    assert job.err.index("nodelaunch: first failure") < job.err.index("restart 1 of 1")


def test_pause_of_the_driver_is_no_hang_of_silent_ranks(box, run):
    source = """
        await_all()
        print("up")
        while not os.path.exists(MARKS + "/end"):
            if RANK == 0: print("step"); mark("count", time.monotonic())
            time.sleep(0.1)
    """
    job = run("--hang_timeout=3", "--first_progress_timeout=200", box.script(source))
    job.await_text("step")
    driver, paused = job.supervisor, time.monotonic()
    driver.suspend()
    until(lambda: float(box.read("count")) > paused + 7, "over twice the timeout")
    driver.resume()
    job.await_text("step", job.out.count("step") + 90)
    box.mark("end")
    assert job.wait() == 0


def test_stalled_reader_is_no_hang_of_silent_ranks(box, run):
    source = """
        await_all()
        print("up")
        while not os.path.exists(MARKS + "/end"):
            print("x" * 99_999) if RANK == 0 else mark("clock", time.monotonic())
            time.sleep(0.05)
    """
    flags = ["--hang_timeout=3", "--first_progress_timeout=200"]
    job = run(*flags, box.script(source), stdout=subprocess.PIPE)
    began = float(box.read("clock"))
    until(lambda: float(box.read("clock")) > began + 12 or "hang" in job.err, "a long stall")
    box.mark("end")
    job.process.stdout.read()
    assert job.wait() == 0


def test_hang_report_and_stacks_group_ranks_across_hosts(box, run):
    source = """
        def odd(): idle()
        def even():
            while RANK == 0 and not os.path.exists(MARKS + "/hush"): print("."); time.sleep(0.2)
            idle()
        ready()
        odd() if RANK == 2 else even()
    """
    job = run("--hang_timeout=4", box.script(source))
    box.ready(4)
    job.await_text("node1: .", 30)  # the silent hosts have outlasted the timeout
    stacks = run(command="stacks", hosts=())
    assert stacks.wait() == 0 and "ranks 1,3:" in stacks.out
    box.mark("hush")
    assert job.wait() == 124
    assert "ranks 0-1,3:" in job.err and "rank 2, the odd one out" in job.err


def test_late_news_of_a_hang_spares_the_next_attempt(box, run):
    # The stacks come only once the hung attempt has failed by itself, and the next one runs.
    spy = "touch marks/spying; until [ -e marks/again ]; do sleep 0.1; done; touch marks/spied"
    box.write("bin/py-spy", f"#!/bin/sh\n{spy}\n", 0o755)
    source = """
        if not ATTEMPT: await_mark("spying"); sys.exit(1)
        mark("again"); await_mark("spied")
        for _ in range(20): print("step"); time.sleep(0.1)
    """
    flags = ["--force_multi", "--nproc=1", "--max_restarts=1", "--first_progress_timeout=3"]
    path = f"--env=PATH={box.path}/bin:{os.path.dirname(sys.executable)}:/usr/bin:/bin"
    assert run(*flags, path, box.script(source), hosts=("--host=node1",)).wait() == 0


def test_progress_of_one_attempt_does_not_shorten_the_start_of_the_next(box, run):
    source = """
        for _ in range(0 if ATTEMPT else 30):  # long enough for news of it to be under way
            print("step"); time.sleep(0.1)
        time.sleep(6 * ATTEMPT)
        sys.exit(not ATTEMPT)
    """
    flags = ["--max_restarts=1", "--hang_timeout=2", "--first_progress_timeout=100", "--nproc=1"]
    secret = "--env=AUTH_LOG_LEVEL=warning"  # and a word of the protocol is never redacted
    job = run(*flags, secret, "--log_dir=logs", box.script(source), hosts=("--host=node1,node2",))
    assert job.wait() == 0 and job.err.count("restart 1 of 1") == 1
    (run_id,) = {folder.name.partition("_")[0] for folder in box.path.glob("logs/*")}
    assert run_id != "none"


def test_stalled_reader_bounds_memory_and_delays_no_failure(box, run):
    source = "ready()\nwhile RANK < 3: print('x' * 9999)\nawait_mark('fail'); sys.exit(4)"
    job = run(box.script(source), stdout=subprocess.PIPE)
    rank, written = box.ready(4)[0], []
    io = Path(f"/proc/{rank}/io")
    until(
        lambda: written.append(io.read_text()) or written[-50:] == [written[-1]] * 50, "the block"
    )
    assert job.supervisor.memory_info().rss < 60 << 20
    box.mark("fail")
    assert job.wait() == 4 and not processes_in(box)


def test_detached_job_outlives_its_starter(box, run):
    job = run("--detach", box.script("ready(); await_mark('go'); print('done')"))
    assert job.wait() == 0
    log = Path(job.out.split("output is in ")[1].strip())
    box.ready(4)
    box.mark("go")
    until(log.with_name("status").exists)
    assert log.read_text().count(": done") == 4
    refused = run("--detach", "missing.py")
    assert refused.wait() == 2 and "does not exist" in refused.err


def test_check_describes_each_host(box, run):
    job = run("--num_gpus=1", command="check")
    assert job.wait() == 0
    assert re.search(r"node3 .* no GPU +10\.77\.0\.3 .* GB/s", job.out)


@pytest.mark.slow
def test_check_finds_the_bad_host_by_pairs(box, run):
    box.write("act.sh", "test $(hostname) != node2 || export GLOO_SOCKET_IFNAME=missing0")
    job = run("--num_gpus=1", "--venv_script=act.sh", command="check")
    assert job.wait() == 1 and "bad: node2 " in job.out


def here(box, *words, **env):
    job = box.spawn([*LAUNCHER, "run", *words], env={"PATH": "/nonexistent", **env})
    job.wait()
    return job


def test_with_no_hosts_it_runs_here_without_ssh(box):
    script = box.script("dump()")
    assert (
        here(
            box, "--hostfile=", "--include=localhost:4,5", script, CUDA_VISIBLE_DEVICES="4,5,6"
        ).status
        == 0
    )
    seen = box.dumps()
    assert (
        seen[1]["argv"][1:] == ["--local_rank=1"]
        and seen[1]["env"]["CUDA_VISIBLE_DEVICES"] == "4,5"
    )
    assert (
        here(box, "--nproc_per_node=2", "--extra_launch_args=role=r,standalone", script).status == 0
    )
    assert [(s["argv"][1:], s["env"]["ROLE_NAME"]) for s in box.dumps().values()] == [([], "r")] * 2


def test_no_ssh_starts_one_node(box):
    box.write("hosts", "boxa slots=2\nboxb slots=1\n")
    flags = ["-H", "hosts", "--no_ssh", "--master_addr=boxa"]
    assert_refused(box, here(box, *flags, box.script("dump()")), "--node_rank")
    assert here(box, *flags, "--node_rank=1", "train.py").status == 0
    assert list(box.dumps()) == [2]


def test_dry_run_of_counted_hosts_needs_no_connection(box):
    job = here(box, "--dry_run", "--json", "--num_gpus=2", "x.py", SLURM_JOB_NODELIST="box[1-2]")
    ranks = json.loads(job.out)["ranks"]
    assert [(rank["rank"], rank["host"]) for rank in ranks][1:3] == [(1, "box1"), (2, "box2")]
    assert_refused(box, here(box, "--hostfile=missing", "x.py"), "cannot read the hostfile")
    assert_refused(box, here(box, "-H", "boxa,boxb", "x.py"), "name hosts with --host")
    for flag, said in (("--master_addr=b", "name b first"), ("--standalone", "is one node")):
        assert_refused(box, here(box, "--host=a,b", flag, "x.py"), said)
    assert_refused(box, here(box, "--autotuning", "run", "x.py"), "tune with deepspeed")


def test_drivers_own_host_gets_the_same_variables_as_the_rest(box, run):
    env = {"NCCL_KEPT": "1", "NCCL_HELD": "1", "OTHER": "1"}
    hosts = ["--host=localhost:1,node2:1"]
    assert run("--exclude_env=NCCL_HELD", box.script("dump()"), hosts=hosts, env=env).wait() == 0
    assert [set(env) & set(rank["env"]) for rank in box.dumps().values()] == [{"NCCL_KEPT"}] * 2


def test_job_does_not_wait_for_a_host_that_nobody_will_replace(box, run):
    job = run("--max_restarts=1", box.script(IDLES))
    psutil.Process(box.ready(4)[2]).parent().terminate()
    assert job.wait() == 143
    assert "the agent on node2 has ended: stopped by SIGTERM" in job.err


def test_job_does_not_wait_for_an_agent_that_never_joined(box, run):
    box.write("slow/torch/__init__.py", "import time; time.sleep(280)")
    box.write("act.sh", 'test $(hostname) = node1 || export PYTHONPATH="$PWD/slow"')
    flags = ["--nnodes=1:3", "--venv_script=act.sh", "--exclude_env=PYTHONPATH"]
    assert run(*flags, box.script("")).wait() == 0
    await_nothing_left(box)


def test_interrupt_before_a_detached_job_starts_stops_it(box, run):
    box.write("act.sh", "touch marks/connecting; sleep 3")
    job = run("--detach", "--venv_script=act.sh", box.script("ready()"))
    box.read("connecting")
    job.signal(signal.SIGINT)
    assert job.wait() == 130
    await_nothing_left(box)
    assert not box.marked("ready0")


def test_restart_promotes_standbys_on_every_host(box, run):
    install(box, peft="")
    script = box.script("import peft" + FAILS_ONCE + "print('early', peft.EARLY)")
    job = run("--max_restarts=1", "--log_dir=logs", script)
    until(lambda: len(events(box, "standby")) == 3, "the standbys")
    box.mark("fail")
    assert job.wait() == 0 and job.out.count("early True") == 4
    await_nothing_left(box)
