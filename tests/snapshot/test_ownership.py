"""A folder belongs to one run, and nothing resumes from another run unless it is told to."""

import os
import shlex
import shutil
import sysconfig

import pytest
from snapshotjobs import COUNTS, finished, steps_on_disk, train

from nodelaunch.control.snapshotmessages import Run
from nodelaunch.errors import LaunchError
from nodelaunch.snapshot.folder import claim_folder, identify_run
from nodelaunch.spec.flags import Spec

from harness import NOBODY, ROOT, assert_refused


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


def test_another_script_is_refused_and_may_start_from_the_state_if_told_to(box):
    box.write("pyproject.toml", "[tool.nodelaunch]\nsnapshot_dir = 'd'\n")
    finished(box, 1, "sharded", 100, name="pretrain.py", folder="")
    before = contents(box.path / "d")
    job = train(box, 1, "sharded", 5, name="finetune.py", folder="")
    assert job.wait() == 2 and not job.out and 'pretrain.py", and this is' in job.err
    assert "--resume_from" in job.err and "Traceback" not in job.err
    assert box.run("submit", "finetune.py").err.endswith(job.err.splitlines()[-1] + "\n")
    options = {"name": "finetune.py", "folder": "e", "flags": ["--resume_from=d"]}
    assert "from 100" in finished(box, 1, "sharded", 102, **options).out
    assert "from 102" in finished(box, 1, "sharded", 103, **options).out  # as after a requeue
    assert contents(box.path / "d") == before and steps_on_disk(box, "e") == [101, 102, 103]


def test_resume_from_may_name_one_step_even_of_the_same_folder(box):
    finished(box, 1, "sharded", 9)
    (first,) = box.path.glob("d/step-000000001-*")
    assert "from 1" in finished(box, 1, "sharded", 3, flags=[f"--resume_from={first}/"]).out
    assert steps_on_disk(box) == [1, 2, 3, 9] and "from 3" in finished(box, 1, "sharded", 3).out


@pytest.mark.parametrize(
    ("path", "said"), [("none", "No such file"), (".", "there is no snapshot")]
)
def test_resume_from_nothing_is_refused(box, path, said):
    assert_refused(box, box.launch(1, "ready()", f"--resume_from={path}"), "--resume_from", said)


def test_second_job_at_once_is_refused_and_a_killed_one_leaves_no_lock(box):
    first = train(box, 1, "sharded", 900, "idle")
    box.ready(1)
    assert_refused(box, train(box, 1, "sharded", 7), "is in use by a job of", "--snapshot_dir")
    first.await_text("step 1 is written")
    first.supervisor.kill()
    box.await_nothing_left()
    assert "from 1" in finished(box, 1, "sharded", 2).out


def test_run_that_does_not_load_neither_deletes_nor_hides(box):
    finished(box, 1, "sharded", 50)
    finished(box, 1, "sharded", 60, "unloaded", flags=["--snapshot_keep=1"])
    assert steps_on_disk(box) == [1, 50, 60] and "from 50" in finished(box, 1, "sharded", 1).out


def test_failed_foreground_job_leaves_its_state_and_the_command_that_resumes_it(box):
    job = finished(box, 2, "sharded", 5, folder="")
    assert steps_on_disk(box, "nodelaunch-jobs/train.py-*/snapshots") == [5]
    assert "from 0" in finished(box, 2, "sharded", 1, folder="").out
    program, *words = shlex.split(job.err.splitlines()[-1].partition("to resume: ")[2])
    assert program == "nodelaunch" and box.run(*words).out == "from 5\n" * 2


def test_foreground_job_that_succeeds_leaves_no_folder(box):
    assert train(box, 1, "sharded", 5, "succeed", folder="").wait() == 0
    assert not (box.path / "nodelaunch-jobs").exists()


def test_detached_job_writes_into_its_own_folder(box):
    assert box.run("run", "--detach", "--nproc=1", box.script(COUNTS), "sharded", 5).status == 0
    assert box.run("wait", "train.py").status == 3
    (folder,) = box.path.glob("nodelaunch-jobs/*")
    assert steps_on_disk(box, "nodelaunch-jobs/*/snapshots") == [1, 5]
    assert "from 5" in finished(box, 1, "sharded", 5, flags=[f"--resume_from={folder}"]).out


def test_folder_of_format_1_is_adopted_by_its_first_job_and_keeps_its_steps(box):
    shutil.copytree(ROOT / "tests/released/snapshots-1/replicated", box.path / "d")
    source = "from nodelaunch import snapshot\nsnapshot.save(snapshot.load()[0] + 1, 0)"
    assert box.launch(1, source, "--snapshot_dir=d", "--role=trainer").wait() == 0
    assert steps_on_disk(box) == [7, 8]
    assert_refused(
        box, box.start("--snapshot_dir=d", box.script("ready()", "other.py")), "train.py"
    )


@pytest.mark.shared_data  # it depends on where torch is installed
def test_ordinary_user_is_told_what_cannot_be_read_and_always_has_somewhere_to_write(public):
    def run(*words):
        command = ["/usr/bin/python3", "-m", "nodelaunch", "--nproc=1", *words]
        job = public.spawn(command, **NOBODY)
        job.wait()
        return job

    (home := public.path / "home").mkdir(mode=0o777)
    home.chmod(0o777)
    public.env |= {"NODELAUNCH_STATE_DIR": f"{home}/state", "XDG_STATE_HOME": str(home)}
    public.env["PYTHONPATH"] = f"{public.path}:{sysconfig.get_path('purelib')}"
    words = ["--snapshot_dir=home/d", public.script(COUNTS), "sharded", 2]
    if "No module named 'torch'" in run(*words).err:
        pytest.skip("needs a torch that any user can import")
    first, second = sorted(home.glob("d/step-*"))
    second.chmod(0)
    job = run(*words[:-1], 1)
    assert job.out == "from 1\n" and "cannot be read (Permission denied)" in job.err
    next(first.glob("*.pt")).chmod(0)
    job = run(*words)
    assert job.status == 1 and not job.out and job.report.count("Permission denied") == 2
    (home / "d").chmod(0o300)
    job = run(*words)
    assert job.status == 2 and "--snapshot_dir: cannot use" in job.err
    public.path.chmod(0o755)
    assert f"step 2 is on disk, in {home}/nodelaunch/" in run(*words[1:]).err


def claimed(base, run, job="job"):
    claim = claim_folder(str(base), run, job)
    os.close(claim.lock)
    os.makedirs(f"{claim.folder}/step-1-a", exist_ok=True)
    return os.path.relpath(claim.folder, base)


def test_tasks_and_roles_get_a_folder_each_and_the_first_adopts_old_steps(tmp_path):
    assert claimed(tmp_path / "new", Run("a", "actor", "3")) == "task-3/actor"
    assert claimed(tmp_path / "new", Run("b", "../critic")) == "___critic"
    (tmp_path / "old/step-1-a").mkdir(parents=True)
    assert [claimed(tmp_path / "old", Run("a", task=n)) for n in "010"] == [".", "task-1", "."]


def test_project_may_move_but_a_script_of_the_same_name_is_another(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir(), (tmp_path / name / "train.py").touch()
    claimed(tmp_path / "a/d", Run(f"{tmp_path}/a/train.py"))
    with pytest.raises(LaunchError, match="holds the snapshots of"):
        claimed(tmp_path / "a/d", Run(f"{tmp_path}/b/train.py"), "second")
    shutil.copytree(tmp_path / "a", tmp_path / "c")
    assert claimed(tmp_path / "c/d", Run(f"{tmp_path}/c/train.py"), "third") == "."


def test_run_is_known_by_its_script_however_that_is_started(tmp_path, monkeypatch):
    def script(*words, **flags):
        return identify_run(Spec(words=words).replace(**flags), "").script

    monkeypatch.chdir(tmp_path)
    (tmp_path / "job/code").mkdir(parents=True)
    (tmp_path / "job/code/.nodelaunch-copy").write_text(str(tmp_path))
    same = [script("./train.py", "--lr=1"), script("job/code/train.py")]
    same += [script("python", "-u", "train.py", no_python=1)]
    assert same == [f"{tmp_path}/train.py"] * 3
    assert script("pkg.a", module=1) == script("python", "-m", "pkg.a", no_python=1) == "-m pkg.a"
    assert script("-c", "one") != script("-c", "two")
