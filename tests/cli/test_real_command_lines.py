"""Command lines that work with the peers, and dry runs that start nothing."""

import json
import os
import sys

import pytest

from harness import assert_refused, world_info
from machines import put, write_sysroot

HERE = os.uname().nodename
STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}
STEP |= dict.fromkeys(("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"), f"box1,{HERE}")
STEP |= {"SLURM_NODEID": "1", "SLURM_PROCID": "1", "SLURM_LOCALID": "0"}


def planned(box, command, *words, **env):
    job = box.run(*command, "--dry_run", "--json", *words, box.script(""), env=env)
    assert job.status == 0
    return json.loads(job.out)["ranks"]


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["--max_restarts=1", "--preload=heavy", "--health_check=touch marks/checked"],
        ["run"],
        ["run", "--hostfile=hosts"],
        ["run", "--hostfile=hosts", "--detach"],
        ["run", "--hostfile=hosts", "--bind_cores_to_rank", "--python", sys.executable],
        ["run", "--host=a:1,b:1", "--no_ssh", "--node_rank=1", "--master_addr=a"],
        ["run", "--host=a:1,b:1", "--launcher=pdsh"],
        ["submit", "--setup=touch marks/setup"],
    ],
    ids=" ".join,
)
def test_dry_run_starts_and_writes_nothing(box, words):
    box.write("hosts", "localhost slots=1")
    box.write("heavy.py", "open('marks/imported', 'w')")
    job = box.run(*words, "--log_dir=logs", "--dry_run", box.script("ready()"))
    assert job.status == 0 and "train.py" in job.out and not box.leftovers()
    assert not [*box.path.glob("marks/*"), *box.path.glob("logs"), *box.path.glob("*-jobs")]


def test_other_dry_runs(box):
    job = box.run("check", "--dry_run")
    assert job.status == 0 and "selftest" in job.out and "all-reduce" not in job.out
    job = box.run("run", "--launcher=slurm", "--host=a,b", "--dry_run", box.script(""))
    assert job.status == 2 and "a dry run submits no job" in job.err
    box.write("job.toml", "script_only = true\n[roles.a]\ncommand = 'true'")
    assert box.run("submit", "job.toml").out.startswith("#!/bin/bash")


@pytest.mark.parametrize(
    "words",
    [
        ["--redirect=3", "--tee=3", "--log-dir", "logs"],
        ["--nproc-per", "1", "--max_restart=0", "--stand"],
        ["--standalone", "--rdzv_endpoint", ":29411"],
        ["--rdzv-conf='join_timeout=5,timeout=5'", "--rdzv-conf", 'timeout="9"'],
        ["--use_env"],
        ["--use-env", f"--world_info={world_info({'a': [0]})}"],
        ["-t", "3", "-r0", "--quiet=0"],
        ["run", "--no_local_rank", "--hostfile=/dev/null", "--num_gpus=1", "--launcher_arg", "-q"],
        ["run", "--no_local_rank", "-ilocalhost:0", "--num_nodes", "-1"],
    ],
    ids=" ".join,
)
def test_runs_and_leaves_the_scripts_arguments_alone(box, words):
    theirs = ["--no", "-h", "--", "--tee"]
    assert box.run(*words, box.script("dump()"), *theirs).status == 0
    assert [rank["argv"][1:] for rank in box.dumps().values()] == [theirs]


def test_ambiguous_abbreviation_names_its_flags(box):
    job = box.run("--master=x", box.script(""))
    assert_refused(box, job, "ambiguous", "--master_addr or --master_port")


@pytest.mark.parametrize("options", [[], ["-X", "dev"]])
def test_code_in_place_of_a_script(box, options):
    flags = [f"--world_info={world_info({'a': [0]})}", "--max_restarts=1"]
    job = box.run(*flags, "--", *options, "-c", "import sys; print(sys.argv)", "x")
    assert job.status == 0 and job.out == "['-c', '--local_rank=0', 'x']\n"


@pytest.mark.parametrize("include", ["localhost:1,0", "localhost:1@localhost:0,1,1"])
def test_include_is_read_as_deepspeed_does_also_inside_an_allocation(box, include):
    allocation = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "box[1-2]"}
    ranks = planned(box, ["run"], f"--include={include}", **allocation)
    assert [rank["env"]["CUDA_VISIBLE_DEVICES"] for rank in ranks] == ["0,1", "0,1"]


@pytest.mark.parametrize("hosts", [[], [f"--host=box1,{HERE}"]])
def test_run_that_srun_starts_on_every_node_runs_its_own_part(box, hosts):
    ranks = planned(box, ["run"], *hosts, **STEP, CUDA_VISIBLE_DEVICES="0,1")
    assert [(r["rank"], r["env"]["WORLD_SIZE"], r["env"]["MASTER_ADDR"]) for r in ranks] == [
        (2, "4", "box1"),
        (3, "4", "box1"),
    ]


def test_run_with_hosts_drives_them_from_the_first_container_only(box):
    env = {"SM_HOSTS": '["a", "b"]', "SM_CURRENT_HOST": "a"}
    assert len(planned(box, ["run"], "--host=a:2,b:2", **env)) == 4
    job = box.run("run", "--host=a:2,b:2", "train.py", env=env | {"SM_CURRENT_HOST": "b"})
    assert_refused(box, job, "by SageMaker", "on the first host")


def test_run_under_srun_with_other_hosts_is_refused(box):
    job = box.run("run", "--host=a,b,c", box.script("ready()"), env=STEP)
    assert_refused(box, job, "task 1 of 2 by Slurm step 7.0", "start it once")


@pytest.mark.parametrize(
    "env",
    [
        {"PBS_NODEFILE": "nodes"},
        {"LSB_DJOB_HOSTFILE": "nodes"},
        {"LSB_MCPU_HOSTS": "launch 1 boxa 2 boxb 2"},
        {"LSB_HOSTS": "boxa boxa boxb boxb"},
    ],
    ids=lambda env: next(iter(env)),
)
def test_allocation_of_pbs_or_lsf_is_refused_with_the_command_that_uses_it(box, env):
    box.write("nodes", "boxa\nboxa\nboxb\nboxb\n")
    assert_refused(box, box.run(box.script("ready()"), env=env), "use nodelaunch run")
    ranks = planned(box, ["run"], "--nproc_per_node=2", **env)
    assert [rank["host"] for rank in ranks] == ["boxa", "boxa", "boxb", "boxb"]


def test_tilde_in_folder_flags(box):
    env = {"HOME": str(box.path / "home")}
    box.write("home/hosts", "localhost slots=1")
    flags = ["--hostfile=~/hosts", "--log_dir=~/logs", "--enable_each_rank_log=~/each"]
    assert box.run("run", *flags, box.script(""), env=env).status == 0
    assert sorted(path.name for path in box.path.glob("home/*")) == ["each", "hosts", "logs"]
    flags = ["--job_dir=~/jobs", "--container=~/i.sif", "--mount=~/data:~/data:ro"]
    script = box.run("submit", "--script_only", *flags, "train.py", env={"HOME": "/h"}).out
    assert "--bind=/h/data:/h/data:ro" in script and "/h/i.sif" in script and "~" not in script


@pytest.mark.parametrize(
    ("version", "inherited", "old", "new"),
    [
        ("1.13.1+cu117", {}, "1", "1"),
        ("2.1.0", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}, "0", None),
        ("2.2.0", {}, None, "3"),  # a save cannot ask it whether a collective was aborted
        ("2.6.0", {}, None, "3"),
        ("2.7.0", {}, None, "1"),
        ("2.13.0", {"NCCL_ASYNC_ERROR_HANDLING": "0"}, None, "0"),
    ],
)
def test_async_error_handling_has_the_name_that_this_torch_knows(box, version, inherited, old, new):
    box.write("lib/torch/version.py", f"__version__ = '{version}'")
    (rank,) = planned(
        box, [], PYTHONPATH=f"{box.path}/lib:{box.env.get('PYTHONPATH', '')}", **inherited
    )
    names = ("NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_ASYNC_ERROR_HANDLING")
    assert [rank["env"].get(name) for name in names] == [old, new]


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/pod/own", "sys/fs/cgroup/pod/cpu.max": "350000 100000"},
        {
            "proc/self/cgroup": "3:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 400000,
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
        },
    ],
    ids=["v2", "v1"],
)
def test_thread_counts_follow_the_cgroups_quota(box, files):
    write_sysroot(box.path / "root")

    def threads(*flags):
        ranks = planned(box, [], *flags, NODELAUNCH_SYSROOT="root")
        return [rank["env"].get("OMP_NUM_THREADS") for rank in ranks]

    assert threads() == [None] and threads("--nproc=2", "--bind_cores_to_rank") == ["4", "4"]
    for path, text in files.items():
        put(box.path / "root", path, text)
    assert threads() == ["4"] and threads("--nproc=2", "--bind_cores_to_rank") == ["2", "2"]
    assert len(threads("--nproc=cpu")) == 4


def test_gpus_whose_device_files_are_yet_to_be_made_are_found(box):
    write_sysroot(root := box.path / "root")
    for minor in (0, 1):
        put(root, f"proc/driver/nvidia/gpus/{minor}/information", f"Device Minor: {minor}")
    put(root, "dev/null", "")
    env = {"NODELAUNCH_SYSROOT": "root", "PATH": f"{box.path}/bin:{os.environ['PATH']}"}
    box.write("bin/nvidia-smi", "#!/bin/sh\nexit 9", 0o755)
    assert len(planned(box, [], **env)) == 1  # a container that was given none
    box.write(
        "bin/nvidia-smi", "#!/bin/sh\necho 'GPU 0: H (UUID: GPU-a)\nGPU 1: H (UUID: GPU-b)'", 0o755
    )
    assert len(planned(box, [], **env)) == 2
    put(root, "dev/nvidia1", "")
    assert len(planned(box, [], **env)) == 1  # a container that was given one


def test_mig_instances_of_a_container_count(box):
    env = {"NVIDIA_VISIBLE_DEVICES": "MIG-a,MIG-b"}
    ranks = planned(box, [], "--virtual_local_rank", **env)
    assert [rank["env"]["CUDA_VISIBLE_DEVICES"] for rank in ranks] == ["MIG-a", "MIG-b"]
    assert "add --virtual_local_rank" in box.run("--dry_run", "train.py", env=env).err
