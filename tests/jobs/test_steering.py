"""The owner watches and steers a job in the same way, however it was started."""

import json
import os
import re
import signal

import pytest

from harness import NOBODY, assert_refused, until


def live(cli):
    return json.loads(cli("status", "train.py", "--json").out)["jobs"][0]["live"] or {}


@pytest.mark.xdist_group("slurm")
@pytest.mark.parametrize("how", ["run", "detach", "elastic", "submit"])
def test_signal_failure_restart_and_drain(box, with_a_spare, how):
    cli, wait = with_a_spare(how, "--on_event=cat >>told")
    until(lambda: live(cli).get("spares") == 1 and live(cli)["step"])
    assert "SIGUSR1 has reached 2 ranks on 2 nodes" in cli("signal", "train.py", "usr1").out
    box.read("usr0"), box.read("usr1")
    box.mark("fail")
    until(lambda: (now := live(cli)).get("attempt") == 1 and now["phase"] == "running")
    assert "the ranks have started again" in cli("restart", "train.py").out
    now = live(cli)
    assert (now["attempt"], now["restarts_left"]) == (2, 2) and "on request" in now["last_cause"]

    members = [node["host"] for node in now["nodes"] if node["state"] == "member"]
    assert "has no node" in cli("drain", "train.py", "boxz").err
    drained = cli("drain", "train.py", members[0])
    assert drained.status == 0 and drained.out.count(members[0]) == 1
    refused = cli("drain", "train.py", members[1])
    assert refused.status == 1 and "it has no spare" in refused.err and live(cli)["attempt"] == 3
    box.mark("done")
    assert wait() == 0

    name = "logs" if how in ("run", "elastic") else "train.py"
    report = json.loads(cli("report", name, "--json").out)
    kinds = [attempt["cause"] and attempt["cause"]["kind"] for attempt in report["attempts"]]
    assert kinds == ["rank", "request", "request", None] and report["state"] == "completed"
    assert [node["host"] for node in report["nodes"]] == members[:1]
    assert sum(report["seconds"].values()) == pytest.approx(report["wall_seconds"])
    assert cli("logs", name, "--rank=1", "--attempt=0", "-n1").out == "ValueError: out of tape\n"
    assert re.fullmatch(
        f"(rank .: rank . on {members[0]}\n|rank 1: (?!rank).*\n)+",
        cli("logs", name, "--host", members[0]).out,
    )
    told = [json.loads(line)["event"] for line in (box.path / "told").read_text().splitlines()]
    assert told == ["start", "failure", "restart", "restart", "node_dropped", "restart", "end"]


def test_drain_shrinks_a_job_that_may(box, cluster, steps):
    on_login = cluster.on("login")
    job = box.start("run", "--host=node[1-2]", "--nnodes=1:2", "--nproc=1", steps, via=on_login)
    box.ready(2)
    assert box.run("drain", job.pid, "node1", via=on_login).out.endswith("again, on node2\n")
    job.await_text("rank 0 on node2")


def test_restart_needs_no_budget_and_gives_the_ranks_their_grace(box):
    source = """
        if os.path.exists(MARKS + "/saved"): sys.exit(0)
        on(signal.SIGTERM, lambda: (time.sleep(0.5), mark("saved"), sys.exit(0)))
        ready(); idle()
    """
    job = box.launch(1, source, "--restart_grace=0")
    box.ready(1)
    assert box.run("restart", "train.py").status == 0 and job.wait() == 0


def test_watch_puts_the_odd_rank_first_and_ends_with_the_job(box, steps):
    job = box.start("--nproc=3", steps)
    pid = box.ready(3)[2]
    assert json.loads(box.run("status", "--json").out)["foreground"][0]["name"] == "train.py"
    os.kill(pid, signal.SIGSTOP)
    watch = box.start("status", job.pid, "--watch")
    watch.await_text("behind")
    assert re.search(r"odd\n\S+ +2 +stopped +\d+ .* MiB +state, behind", watch.out)
    os.kill(pid, signal.SIGCONT)
    box.mark("done")
    assert job.wait() == watch.wait() == 0


def test_watch_shows_the_use_of_a_ranks_own_gpu(box):
    from nodelaunch.control.events import RankState
    from nodelaunch.diagnose.queries import measure_ranks

    box.write(
        "bin/nvidia-smi", "#!/bin/sh\necho '0, GPU-a, 5, 1'; echo '1, GPU-b, 97, 2048'", 0o755
    )
    (state,) = measure_ranks([(RankState(0), os.getpid(), ["GPU-b"])], {"PATH": f"{box.path}/bin"})
    assert (state.gpu, state.gpu_memory) == (0.97, 2 << 30)


def test_a_name_that_fits_two_running_jobs_steers_neither(box):
    script = box.script("mark(sys.argv[1]); idle()")
    for name in "ab":
        box.start("--nproc=1", script, name)
        box.read(name)
    refused = box.run("signal", "train.py", "KILL")
    assert refused.status == 2 and "is several jobs" in refused.err


def test_a_teammate_can_read_a_job_but_not_steer_it(public):
    box, source = public, "print('hello'); ready(); await_mark('done')"
    assert box.run("run", "--detach", "--nproc=1", box.script(source), umask=0o002).status == 0
    box.ready(1)
    assert box.run("status").status == 0
    (folder,) = box.path.glob("nodelaunch-jobs/*")

    def other(*words):
        env = {"XDG_STATE_HOME": "/nowhere"}
        job = box.spawn(["/usr/bin/python3", "-m", "nodelaunch", *words], env=env, **NOBODY)
        job.wait()
        return job

    assert "hello" in other("logs", folder).out and "1 attempt" in other("report", folder).out
    assert other("restart", folder).status == 1
    assert [path.stat().st_mode & 0o777 for path in (folder, folder / "requests")] == [0o755, 0o700]
    box.mark("done")
    assert box.run("wait", "train.py").status == 0
    assert "is completed, and not running" in box.run("restart", "train.py").err


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["signal", "x"], "expected nodelaunch signal JOB NAME"),
        (["signal", "x", "USR9"], "expected a signal"),
        (["drain", "x", "boxa"], 'you have no job "x"'),
        (["report"], "name one job"),
        (["report", "marks"], "no record of a job"),
        (["status", "--watch"], "name one job"),
        (["--metrics_file=marks", "probe.py"], "is a folder"),
    ],
)
def test_mistakes_are_named(box, words, phrase):
    assert_refused(box, box.start(*words), phrase)


def test_a_script_with_a_commands_name_runs_by_its_path_and_stop_is_never_suggested(box):
    box.write("report", "print('mine')")
    assert box.run("./report").out == "mine\n" and "name one job" in box.run("report").err
    assert "did you mean nodelaunch drain" in box.run("drian").err
    assert "nodelaunch stop" not in box.run("stap").err + box.run("top").err
