"""Submitting, watching, requeueing and stopping, on real Slurm."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from nodelaunch.slurm import commands as states

from cluster import Cluster, await_nothing_left
from harness import LAUNCHER, ROOT, TRAIN, need, until
from standbys import FAILS_ONCE, install

NASTY = 'it\'s "$(touch pwned)" `x` # \\ %j'


@pytest.fixture
def own_cluster():
    with Cluster(3, slurm=True) as cluster:
        yield cluster


@pytest.fixture
def cli(box, own_cluster):
    def run(*words, **options):
        job = box.spawn([*own_cluster.on("login"), *LAUNCHER, *words], **options)
        job.wait()
        return job

    return run


def jobs(cli, *words, **options):
    return json.loads(cli("status", *words, "--json", **options).out)["jobs"]


def log(box):
    return "".join(path.read_text() for path in box.path.glob("nodelaunch-jobs/*/output*.log"))


def test_text_stays_text_and_nothing_of_a_parent_job_is_inherited(box, cli, own_cluster):
    parent = {"SLURM_JOB_ID": "99", "SLURM_CPUS_PER_TASK": "64", "SLURM_MEM_PER_CPU": "999999"}
    parent["SBATCH_JOB_NAME"] = "the site's"
    parent |= {"RANK": "5", "LOCAL_RANK": "1", "SLURM_CONF": "/etc/slurm/../slurm/slurm.conf"}
    flags = ["--nodes=2", "--gpus_per_node=2", f"--name={NASTY}", f"--env=A={NASTY}", "--wait"]
    job = cli(
        "submit",
        *flags,
        "--setup=set -eu; export B=$((6 * 7)) results=/x",
        box.script("dump()"),
        NASTY,
        env=parent,
    )
    assert job.status == 0 and "submitted job 1;" in job.out
    seen = box.dumps()
    assert list(seen) == [0, 1, 2, 3] and seen[3]["argv"][1:] == [NASTY]
    assert [seen[3]["env"][name] for name in ("A", "B", "SLURM_JOB_NAME")] == [NASTY, "42", NASTY]
    assert not (box.path / "pwned").exists()


def test_failed_job_has_its_first_cause_also_when_slurm_cannot_say(box, cli):
    source = "await_all()\nif RANK == 1: print('bad shard', file=sys.stderr); sys.exit(3)\nidle()"
    job = cli("submit", "--nodes=2", "--wait", "--name=exp-1", box.script(source))
    assert job.status == 3 and "rank 1 on node2" in job.err
    assert "bad shard" in cli("status", "exp-.*").out and "bad shard" in cli("logs", "1").out
    assert cli("wait", "exp-1").status == 3

    env = {"PATH": f"{box.path}/bin:{os.environ['PATH']}"}
    box.write("bin/squeue", "#!/bin/sh\necho 'squeue: error: Socket timed out' >&2\n", 0o755)
    assert jobs(cli, env=env)[0]["state"] == "unknown"
    assert cli("wait", "1", "--timeout=0.5", env=env).status == 124
    box.write("bin/squeue", "#!/bin/sh\necho 'CLUSTER: name'\n", 0o755)  # it has forgotten the job
    (forgotten,) = jobs(cli, env=env)
    assert (forgotten["state"], forgotten["status"]) == ("failed", 3)
    assert "bad shard" in forgotten["report"] and forgotten["cause"]["host"] == "node2"


def test_stop_cancels_nothing_that_it_cannot_tell_is_ours_and_leaves_no_false_mark(box, cli):
    submitted = json.loads(cli("submit", "--json", box.script("ready(); await_mark('go')")).out)
    assert submitted["jobs"][0]["id"] == "1"
    box.ready(1)
    assert cli("stop", "--all", "other").status == 2
    env = {"PATH": f"{box.path}/bin:{os.environ['PATH']}"}
    box.write("bin/scancel", "#!/bin/sh\ntouch asked; echo 'error: timed out' >&2; exit 1\n", 0o755)
    box.write("bin/sacct", "#!/bin/sh\necho '1|RUNNING'\n", 0o755)
    for row, status in (("1|RUNNING|None|another job's comment", 0), ("", 125)):
        box.write("bin/squeue", f'#!/bin/sh\necho "{row}"\n', 0o755)
        assert cli("stop", "1", env=env).status == status and not (box.path / "asked").exists()
    (box.path / "bin/squeue").unlink()
    assert cli("stop", "1", env=env).status == 125 and (box.path / "asked").exists()
    assert not list(box.path.glob("nodelaunch-jobs/*/stopped"))
    box.mark("go")
    assert cli("wait", "1").status == 0


@pytest.mark.slow
def test_hangs_are_judged_by_every_nodes_progress_and_stacks_can_be_taken(box, cli, own_cluster):
    source = """
        await_all()
        print("up")
        while RANK == 0 and not os.path.exists(MARKS + "/hush"): print("step"); time.sleep(0.2)
        idle()
    """
    flags = ["--nodes=2", "--hang_timeout=4", "--first_progress_timeout=200"]
    assert cli("submit", *flags, box.script(source)).status == 0
    until(lambda: log(box).count("step\n") > 40 or "hang," in log(box), "twice the timeout")
    assert "hang," not in log(box)
    srun = [*own_cluster.on("login"), "srun", "--jobid=1", "--overlap"]
    stacks = box.spawn([*srun, *LAUNCHER, "stacks"])
    assert stacks.wait() == 0 and "rank 0 is in" in stacks.out and "rank 1 is in" in stacks.out
    box.mark("hush")
    assert cli("wait", "1").status == 124


def test_what_fails_in_the_batch_script_is_the_jobs_cause(box, cli):
    job = cli("submit", "--wait", "--setup=(exit 7)", box.script(""))
    assert job.status == 7 and "job 1 failed: --setup exited with code 7" in job.err
    box.write("job.toml", '[roles.a]\ncommand = "true"\n[roles.b]\ncommand = "true"\nafter = "a"')
    job = cli("submit", "--wait", "job.toml")
    assert job.status == 125 and "job 2 failed: role b never started" in job.err


@pytest.mark.slow
def test_training_is_warned_requeued_and_resumed_to_the_same_weights(box, cli, own_cluster):
    # The first run pauses at its first checkpoint, so that the warning cannot come too late.
    source = f"""
        import runpy, torch
        if "SLURM_RESTART_COUNT" not in os.environ and "--checkpoint=lm.pt" in sys.argv:
            save = torch.save
            torch.save = lambda *a: (save(*a), mark("saving"), await_mark("warned"))
        torch.cuda.is_available = lambda: False
        runpy.run_path({TRAIN!r}, run_name="__main__")
    """
    box.env["OMP_NUM_THREADS"] = "1"  # the hosts share their cores
    words = ["--nodes=2", "--gpus_per_node=1", box.script(source), "--steps=300", "--every=100"]
    assert cli("submit", "--requeue=1", *words, "--checkpoint=lm.pt").status == 0
    box.read("saving")
    own_cluster.output("login", "scancel", "--batch", "--signal=USR1", "1")
    box.mark("warned")
    calm = cli("submit", "--wait", *words)
    assert cli("wait", "1").status == calm.status == 0
    resumed = cli("logs", "1").out
    step = re.search(r"stopping at step (\d+)", resumed)[1]
    assert "returning to the queue" in resumed and f"from step {step}" in resumed
    assert re.search("weights .*", resumed)[0] == re.search("weights .*", calm.out)[0]


@pytest.mark.parametrize("how", ["stop", "scancel"])
def test_warning_reaches_the_ranks_alone_and_a_cancelled_job_is_gone(box, cli, own_cluster, how):
    source = """
        child(f"child{RANK}"); daemon(f"daemon{RANK}")
        on(signal.SIGUSR2, lambda: mark(f"warned{RANK}"))
        ready(); idle()
    """
    own_cluster.output("login", "sbatch", "-o", "/dev/null", "-D", "/", "--wrap", "sleep 280")
    cli(
        "submit",
        "--setup=set -e",
        "--nodes=2",
        "--requeue",
        "--warning_signal=USR2",
        box.script(source),
    )
    box.ready(2)
    own_cluster.output("login", "scancel", "--batch", "--signal=USR2", "2")
    box.read("warned0"), box.read("warned1")
    assert Path(f"/proc/{box.pid('child1')}/cwd").exists()
    cli("stop", "--all") if how == "stop" else own_cluster.output("login", "scancel", "2")
    assert cli("wait", "2").status == 143 and jobs(cli)[0]["state"] == "cancelled"
    await_nothing_left(box)
    assert own_cluster.output("login", "squeue", "-h", "-o", "%i").split() == ["1"]


@pytest.mark.slow
def test_failed_rank_and_failed_node_are_replaced_inside_the_allocation(box, cli, own_cluster):
    source = """
        host = os.uname().nodename
        if ATTEMPT == 0 and RANK == 1: sys.exit(1)
        mark(f"{ATTEMPT}-{host}")
        await_mark("1-node3")
    """
    flags = ["--nodes=2", "--spare_nodes=1", "--max_restarts=1"]
    conf = "--rdzv_conf=keep_alive_interval=0.5"
    cli(
        "submit",
        *flags,
        conf,
        "--health_check=test $(hostname) != node3 -o -e marks/1-node2",
        "--grow_cooldown=0",
        box.script(source),
    )
    box.read("1-node2")
    own_cluster.control("crash", "node2")
    box.read("1-node3")
    own_cluster.output("login", "scontrol", "update", "nodename=node2", "state=down", "reason=test")
    assert cli("wait", "1").status == 0


@pytest.mark.parametrize(("lost", "status"), [("node1", 0), ("node1", 5), ("node2", 0)])
@pytest.mark.slow
def test_spare_replaces_any_node_and_the_allocation_ends_with_the_job(
    box, cli, own_cluster, lost, status
):
    source = f"""
        mark(os.uname().nodename)
        await_mark("node3")
        print("rank", RANK, "goes on")
        await_all()
        sys.exit({status})
    """
    flags = ["--nodes=2", "--spare_nodes=1", "--max_restarts=1", "--no_restart_codes=5"]
    cli(
        "submit",
        *flags,
        "--rdzv_conf=keep_alive_interval=0.5,last_call_timeout=60",
        box.script(source),
    )
    box.read("node1"), box.read("node2")
    own_cluster.control("crash", lost)
    assert cli("wait", "1").status == status
    assert jobs(cli, "1")[0]["state"] == ("failed" if status else "completed")
    assert "rank 0 goes on" in log(box) and "rank 1 goes on" in log(box)
    assert log(box).count("nodelaunch: 2 attempts") == 1 and f"{lost} is lost" in log(box)
    until(
        lambda: not own_cluster.output("login", "squeue", "-ht", "running"), "the allocation's end"
    )
    assert " Killed " not in log(box)
    await_nothing_left(box)


def test_python_api_with_an_array(box, own_cluster):
    box.script("sys.exit(int(os.environ.get('SLURM_ARRAY_TASK_ID') or idle()))")
    program = """
        import nodelaunch as nl
        tasks, idler = nl.submit_array("train.py", "0,2"), nl.submit("train.py", name="idler")
        print([(job.id, job.state, job.status) for job in nl.wait(tasks)])
        print(nl.wait(idler, ["running"])[0].state, [job.name for job in nl.find("id.*")])
        try: nl.wait("idler", timeout=0.1)
        except TimeoutError: print(len(nl.stop_all()), nl.wait(idler)[0].state)
    """
    job = box.spawn([*own_cluster.on("login"), sys.executable, box.write("api.py", program)])
    assert job.wait() == 0
    assert job.out.splitlines() == [
        "[('1_0', 'completed', 0), ('1_2', 'failed', 2)]",
        "running ['idler']",
        "1 cancelled",
    ]


@pytest.mark.slow
def test_roles_example_runs_and_a_role_runs_alone(box, cli):
    shutil.copytree(ROOT / "scripts/examples/roles", box.path, dirs_exist_ok=True)
    job = cli("submit", "--wait", "job.toml")
    assert job.status == 0 and "trainer 1: the number is 7.0" in job.out
    assert sorted(re.findall(r"serving on node1:\d+, GPU (\d)", job.out)) == ["0", "1"]
    assert len(list(box.path.glob("nodelaunch-jobs/*/*/*/attempt_0/*/stdout.log"))) == 4
    await_nothing_left(box)
    cli("submit", "--only=server", "job.toml")
    until(lambda: log(box).count("serving on") == 4)
    assert cli("stop", "2").out == "stopping 2 (roles-example)\n"


def test_roles_on_one_node_get_disjoint_gpus_and_a_failure_is_the_jobs(box, cli):
    box.script("""
        mark(os.environ["ROLE_NAME"], os.environ["CUDA_VISIBLE_DEVICES"])
        await_mark("a", "b")
        sys.exit(6) if os.getenv("FAIL") else idle()
    """)
    role = '[roles.{}]\ncommand = "python train.py"\ngpus = 1\n'.format
    box.write("job.toml", role("a") + role("b") + "env = { FAIL = 1 }\n")
    assert cli("submit", "--wait", "job.toml").status == 6
    assert (box.read("a"), box.read("b")) == ("0", "1")


def test_detached_run_answers_to_the_same_commands(box, cli):
    job = cli(
        "run",
        "--detach",
        "--name=bg",
        "--host=node1:1,node2:1",
        box.script("print('up'); ready(); idle()"),
    )
    box.ready(2)
    assert job.status == 0 and jobs(cli, "bg")[0]["state"] == "running"
    assert cli("stop", "bg").status == 0 and cli("wait", "bg").status == 143
    assert "node2: up" in cli("logs", "-f", "bg").out
    await_nothing_left(box)


def test_job_runs_in_apptainer(box, cli, tmp_path):
    path = f"{ROOT}/.venv-apptainer/bin:{os.environ['PATH']}"
    need(shutil.which("apptainer", path=path), "Apptainer (scripts/setup apptainer)")
    # An image that has nothing but the system's /usr, which is mounted into it.
    image, work = tmp_path / "image", tmp_path / "work"
    for folder in (
        "usr",
        "etc",
        "proc",
        "sys",
        "dev",
        "tmp",
        "var/tmp",
        "opt/nodelaunch/nodelaunch",
    ):
        (image / folder).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (image / name).symlink_to(f"usr/{name}")
    (image / "only-in-the-image").touch()
    work.mkdir()
    (work / "t.py").write_text(
        "import os; print(os.getenv('RANK'), os.getenv('A'), os.listdir('/'))\n"
        "os.makedirs(os.path.expanduser('~/.triton'), exist_ok=True)"
    )
    flags = ["--nodes=2", f"--container={image}", "--container_args=--userns", "--mount=/usr"]
    job = cli(
        "submit",
        *flags,
        "--python=/usr/bin/python3",
        "--env=A=set",
        "--wait",
        "t.py",
        env={"PATH": path},
        cwd=work,
    )
    assert job.status == 0
    assert sorted(re.findall(r"(\d) set .*only-in-the-image", job.out)) == ["0", "1"]
    assert list(work.glob("nodelaunch-jobs/*/home/.triton"))


def test_one_node_has_a_spare_and_its_stacks_are_shown_on_the_login_node(box, cli):
    script = box.script("print('on', os.uname().nodename); mark(os.uname().nodename); idle()")
    flags = ["--nodes=1", "--spare_nodes=1", "--nproc_per_node=1", "--max_restarts=1"]
    assert cli("submit", *flags, script).status == 0
    box.read("node1")
    until(lambda: "job 1: rank 0 is in idle" in cli("stacks", "1").out)
    assert cli("drain", "1", "node1").status == 0 and box.read("node2")
    until(lambda: re.findall(r"(?m)on (node.)$", log(box))[-1] == "node2")
    assert cli("stop", "1").status == 0 and log(box).count("on node2\n") == 1


def test_progress_bars_leave_the_log_in_whole_lines(box, cli):
    source = """
        for step in range(40):
            os.write(2, f"\\r{'█' * 41} {step}".encode())
            time.sleep(0.01)
            step % 10 or print("loss")
    """
    assert cli("submit", "--nodes=2", "--nproc_per_node=1", box.script(source)).status == 0
    assert cli("wait", "1").status == 0
    lines = log(box).splitlines()
    assert lines.count("loss") == 8
    assert all(lines.count(f"{'█' * 41} {step}") == 2 for step in range(40))


def test_restart_promotes_standbys_in_a_submitted_job(box, cli):
    install(box, peft="")
    script = box.script("import peft" + FAILS_ONCE + "print('early', peft.EARLY)")
    assert cli("submit", "--nodes=2", "--nproc_per_node=1", "--max_restarts=1", script).status == 0
    until(lambda: log(box).count(" ready, in ") == 2, "the standbys")
    box.mark("fail")
    assert cli("wait", "1").status == 0 and log(box).count("early True") == 2


@pytest.mark.slow
def test_warning_to_the_last_task_of_an_array_leaves_its_siblings_alone(box, cli, own_cluster):
    source = """
        name = os.environ["SLURM_ARRAY_TASK_ID"] + "-" + os.environ.get("SLURM_RESTART_COUNT", "0")
        on(signal.SIGUSR1, lambda: (mark(f"warned{name}"), sys.exit()))
        mark(name, os.environ["SLURM_JOB_ID"])
        await_mark("go")
    """
    cli("submit", "--array=0-1", "--requeue=1", "--name=étude 👩‍🔬", box.script(source))
    assert box.read("0-0") != box.read("1-0") == "1"
    own_cluster.output("login", "scancel", "--batch", "--signal=USR1", "1_1")
    box.read("warned1-0"), box.read("1-1")
    box.mark("go")
    assert cli("wait", "étude 👩‍🔬").status == 0
    assert not box.marked("warned0-0") and not box.marked("0-1")
    await_nothing_left(box)  # nor the timer that the warning started


@pytest.mark.parametrize("requeues", [0, 1])
def test_warning_during_the_setup_does_not_kill_the_job(box, cli, own_cluster, requeues):
    setup = "--setup=touch marks/setup; until test -e marks/go; do sleep 0.1; done"
    script = box.script("print('run', os.environ.get('SLURM_RESTART_COUNT', 0))")
    cli("submit", setup, "--warning_signal=USR1", f"--requeue={requeues}", script)
    box.read("setup")
    own_cluster.output("login", "scancel", "--batch", "--signal=USR1", "1")
    box.mark("go")
    assert cli("wait", "1").status == 0 and re.findall("(?m)^run (.)", log(box)) == [str(requeues)]


@pytest.mark.parametrize(("code", "expected"), [(0, 0), (3, 3)])
def test_status_is_the_agents_when_srun_exits_1_after_an_oom_kill(box, cli, code, expected):
    # The testbed's Slurm has no cgroups, and so never sees an OOM kill.
    box.write("bin/srun", f'#!/bin/sh\n{shutil.which("srun")} "$@"\nexit 1\n', 0o755)
    script = box.script(f"os.kill(os.getpid(), 9) if not ATTEMPT else sys.exit({code})")
    env = {"PATH": f"{box.path}/bin:{os.environ['PATH']}"}
    assert cli("submit", "--wait", "--max_restarts=1", script, env=env).status == expected


def test_wait_says_that_slurm_ended_the_job(box, cli, own_cluster):
    login = own_cluster.on("login")
    flags = ["--wait", "--nodes=2", "--requeue=0"]
    job = box.spawn([*login, *LAUNCHER, "submit", *flags, box.script("ready(); idle()")])
    box.ready(2)
    own_cluster.output("login", "scontrol", "update", "nodename=node2", "state=down", "reason=test")
    assert job.wait() != 0 and "Slurm says NODE_FAIL: one of its nodes failed" in job.err


@pytest.mark.slow
def test_job_is_requeued_when_a_node_fails(box, cli, own_cluster):
    cli("submit", "--nodes=2", box.script("ready(); 'SLURM_RESTART_COUNT' in os.environ or idle()"))
    box.ready(2)
    own_cluster.output("login", "scontrol", "update", "nodename=node2", "state=down", "reason=test")
    assert cli("wait", "1").status == 0
    attempts = json.loads(cli("report", "1", "--json").out)["attempts"]
    assert [attempt["requeues"] for attempt in attempts] == [0, 1]


def test_roles_get_one_sigterm_when_another_ends(box, cli):
    source = """
        told = []
        on(signal.SIGTERM, lambda: told.append(time.monotonic()))
        ready()
        while not told: time.sleep(0.01)
        time.sleep(2)
        mark("spread", told[-1] - told[0])
    """
    box.script(source)
    box.script("await_mark('ready0')", "ends.py")
    box.write(
        "job.toml", "[roles.a]\ncommand = 'python train.py'\n[roles.b]\ncommand = 'python ends.py'"
    )
    assert cli("submit", "--wait", "job.toml").status == 0
    assert float(box.read("spread")) < 1  # Slurm's own, and the agent's


def test_every_state_that_this_slurm_has_is_known(box, own_cluster):
    job = box.spawn([*own_cluster.on("login"), "squeue", "--states=nonsense"])
    job.wait()
    listed = set(re.findall(r"\b[A-Z_]{6,}\b", job.err.partition("include:")[2]))
    assert "TIMEOUT" in listed
    assert listed <= {*states.WAITING, *states.RUNNING, *states.ENDED, "PREEMPTED"}
