"""Unchanged scripts on two hosts and a spare, killed at 20 random moments, once with a whole node.

RUN_CLM names a copy of examples/pytorch/language-modeling/run_clm.py from transformers' repository.
"""

import os
import random
import re
import signal
import time
from pydoc_data.topics import topics

import pytest
from autosnapshots import LIGHTNING, PRELOAD, TRAINER, environment

from harness import need, until

KILLS, WITH_A_NODE = 20, 10
CLM = """--model_type=gpt2 --tokenizer_name=distilbert/distilgpt2 --train_file=../text.txt
    --config_overrides=n_layer=1,n_embd=16,n_head=2 --block_size=16 --do_train --use_cpu
    --ddp_backend=gloo --per_device_train_batch_size=8 --max_train_samples=400 --max_steps=90
    --logging_steps=1 --save_steps=20 --disable_tqdm=true --report_to=none --output_dir=output"""
SCRIPTS = {
    "run_clm": [os.environ.get("RUN_CLM"), *CLM.split()],
    "trl": [TRAINER.with_name("with_trl.py"), "../text.txt"],
    "zero": [TRAINER, "zero=2", "steps=90", "save_steps=20", "pause=0.1"],
    "lightning": [LIGHTNING, "steps=90", "pause=0.1"],
}


def steps_in(job):
    return job.out.count("trains ") + job.out.count("{'loss'") // 2  # Each host prints the loss.


def outcome(job, folder):
    """The weights, from the script's lines or from the file that it has saved."""
    assert job.process.wait(600) == 0
    found = sorted(re.findall(r"result \d+ (?:weights|generators).*", job.out))
    found += [path.read_bytes() for path in folder.glob("output/*model.safetensors")]
    assert found
    return found


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", SCRIPTS)
def test_random_kills_change_no_bit(box, own_cluster, name):
    need(SCRIPTS[name][0], "RUN_CLM")
    chance, lines = random.Random(name), topics["specialnames"].splitlines()
    box.write("text.txt", "\n".join(line for line in lines if len(line) > 40))
    env = environment(box) | {
        n: v for n, v in os.environ.items() if n.startswith(("HF_", "TORCH_EX"))
    }
    env["HF_HOME"] = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    preload = f"--preload={PRELOAD[LIGHTNING if name == 'lightning' else TRAINER]}"
    for folder in ("calm", "killed"):
        (box.path / folder).mkdir()
    calm = box.start("--nproc=2", preload, *SCRIPTS[name], env=env, cwd=box.path / "calm")
    expected = outcome(calm, box.path / "calm")

    flags = ["--host=node[1-3]", "--nnodes=2", "--nproc=1", "--auto_snapshot", "--max_restarts=99"]
    flags += ["--snapshot_overhead=100", "--restart_backoff=0", "--no_standby", "--log_level=debug"]
    flags += [f"--env={n}={v}" for n, v in (env | {"HF_HUB_OFFLINE": "1"}).items()]
    via = own_cluster.on("login")
    job = box.start("run", *flags, preload, *SCRIPTS[name], via=via, cwd=box.path / "killed")
    for kill in range(KILLS):
        job.await_text(" is pid ", 2 * (kill + 1))
        ranks = re.findall(r"(node\d): rank \d is pid (\d+)", job.err)[-2:]
        host, pid = chance.choice(sorted(ranks))
        if kill % 7 == 6:  # while it resumes
            job.await_text("resuming from", kill)
        else:
            wanted = steps_in(job) + chance.choice((2, 3))  # The first is then saved.
            until(lambda wanted=wanted: steps_in(job) >= wanted or not job.running, "a step")
        if kill == WITH_A_NODE:
            # The ranks are held, so that the training does not end while the replicas are made.
            for _, each in ranks:
                os.kill(int(each), signal.SIGSTOP)
            arrivals = job.err.rpartition(" is pid ")[2].count("have come in")
            job.await_text("have come in", job.err.count("have come in") + max(2 - arrivals, 0))
            own_cluster.control("crash", host)
        else:
            time.sleep(chance.uniform(0, 0.1))  # the random moment
            os.kill(int(pid), signal.SIGKILL)
    assert outcome(job, box.path / "killed") == expected
    assert f"{KILLS + 1} attempts" in job.err and "from a partner" in job.err
    assert job.err.count("resuming from") == KILLS
