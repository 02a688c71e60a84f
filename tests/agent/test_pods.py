"""The agent as pid 1 of a pod, with no flags: the variables, names and mounts are the kubelet's."""

import sys

import psutil
import pytest

from harness import LAUNCHER, free_port, need_root, need_torch

# Its own pids, host name, /etc/hosts and /dev/termination-log; the network is shared.
POD = """
    set -e
    name=$1; shift
    hostname "$name"
    mount --bind "hosts" /etc/hosts
    mkdir "$name" "$name/dev"
    : >"$name/reason"
    mount -t tmpfs none "$name/dev"
    for device in null zero urandom random; do
        : >"$name/dev/$device"
        mount --bind "/dev/$device" "$name/dev/$device"
    done
    : >"$name/dev/termination-log"
    mount --bind "$name/reason" "$name/dev/termination-log"
    mount --rbind "$name/dev" /dev
    exec "$@"
"""
DOMAIN = "train.default.svc.cluster.local"
TRAIN = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.ones(1))
    print("world of", int(total), "at", os.environ["MASTER_ADDR"])
    dist.destroy_process_group()
"""


def pod(box, index, env, *words):
    need_root()
    box.write("pod.sh", POD)
    if not (box.path / "hosts").exists():
        lines = (f"127.0.0.1\ttrain-{n}.{DOMAIN}\ttrain-{n}\n" for n in range(2))
        box.write("hosts", "127.0.0.1\tlocalhost\n" + "".join(lines))
    unshare = ["unshare", "--pid", "--fork", "--mount-proc", "--uts", "sh", "pod.sh"]
    return box.spawn([*unshare, f"train-{index}", *LAUNCHER, *words], env=env)


def reason(box, index=0):
    return (box.path / f"train-{index}/reason").read_text()


ENVIRONMENTS = {
    "Kubeflow Trainer": "PET_NNODES=2 PET_NPROC_PER_NODE=1 PET_NODE_RANK={n}"
    " PET_MASTER_ADDR={first} PET_MASTER_PORT={port} JOB_COMPLETION_INDEX={n}",
    "PyTorchJob": "WORLD_SIZE=2 RANK={n} MASTER_ADDR={first} MASTER_PORT={port}",
    "indexed Job": "JOB_COMPLETION_INDEX={n} NODELAUNCH_NNODES=2 NODELAUNCH_MASTER_PORT={port}",
    "indexed Job with a size": "JOB_COMPLETION_INDEX={n} WORLD_SIZE=2 MASTER_PORT={port}",
}


def variables(kind, n, port):
    text = ENVIRONMENTS[kind].format(n=n, port=port, first=f"train-0.{DOMAIN}")
    return dict(word.split("=") for word in text.split())


@pytest.mark.parametrize("kind", ENVIRONMENTS)
def test_pods_form_one_job(box, kind):
    script, port = box.script("dump()"), free_port()
    pods = [pod(box, n, variables(kind, n, port), script) for n in (1, 0)]
    assert [each.wait() for each in pods] == [0, 0] and not reason(box)
    names = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    seen = [[dumped["env"][name] for name in names] for dumped in box.dumps().values()]
    assert seen == [[str(n), "2", f"train-0.{DOMAIN}", str(port)] for n in range(2)]


def test_pods_train_restart_and_both_give_the_first_cause(box):
    need_torch()
    script = box.script(TRAIN + "    {}['shard-0042'] if RANK else idle()")
    port, more = free_port(), {"NODELAUNCH_MAX_RESTARTS": "1", "NODELAUNCH_NO_STANDBY": "1"}
    pods = [pod(box, n, variables("indexed Job", n, port) | more, script) for n in (1, 0)]
    assert [each.wait() for each in pods] == [1, 1]
    for n, each in enumerate(pods):
        assert each.out.count("world of 2") == 2
        assert "rank 1 on train-1" in reason(box, n) and "KeyError: 'shard-0042'" in reason(box, n)


def test_long_cause_keeps_its_summary_and_its_error_and_no_secret(box):
    source = "sys.exit(('é' * 900 + '\\n') * 7 + 'bad ' + os.environ['HF_TOKEN'])"
    assert pod(box, 0, {"HF_TOKEN": "hush-hush"}, box.script(source)).wait() == 1
    text = reason(box)
    assert 4000 < len(text.encode()) <= 4096
    assert "rank 0 on train-0" in text.split("\n")[0] and text.endswith("bad <HF_TOKEN>\n")


def test_mistake_is_the_reason_too(box):
    assert pod(box, 0, {}, "missing.py").wait() == 2
    assert '"missing.py" does not exist' in reason(box)


@pytest.mark.parametrize("script", ["missing.py", "train.py"])
def test_another_termination_log_can_be_named(box, script):
    box.script("sys.exit('train.py has failed')")
    assert (
        box.run("--termination_log=why", script).status and script in (box.path / "why").read_text()
    )


def test_pod_that_is_not_told_of_its_siblings_says_so(box):
    job = pod(box, 1, {"JOB_COMPLETION_INDEX": "1"}, box.script(""))
    assert job.wait() == 0 and "training alone; set NODELAUNCH_NNODES" in job.err


def test_deleted_pod_gives_its_ranks_their_grace_under_exec(box):
    script = box.script(
        "on(15, lambda: (time.sleep(0.3), mark('saved'), sys.exit())); ready(); idle()"
    )
    line = '"$0" -m torch.distributed.run "$1"; true'
    job = pod(box, 0, {}, "exec", "--", "sh", "-c", line, sys.executable, script)
    box.ready(1)
    psutil.Process(job.pid).children()[0].terminate()
    assert job.wait() == 143 and box.marked("saved") and reason(box) == "stopped by SIGTERM\n"
