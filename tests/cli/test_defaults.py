"""A flag's default comes from NODELAUNCH_<FLAG>, and then from [tool.nodelaunch]."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

import nodelaunch
from nodelaunch.cli.parsing import parse
from nodelaunch.jobs.submitting import complete
from nodelaunch.spec.commandflags import FLAGS, CheckSpec, LogsFlags, RunSpec, StopFlags, SubmitSpec
from nodelaunch.spec.defaults import RESERVED
from nodelaunch.spec.flags import Spec

from harness import LAUNCHER, assert_refused, need_root, world_info


@pytest.fixture
def project(box, monkeypatch):
    monkeypatch.chdir(box.path)
    return lambda text: box.write("pyproject.toml", f"[tool.nodelaunch]\n{text}")


def test_command_line_wins_then_the_variable_then_the_file(box, project):
    project("nproc-per-node = 3\nmax_restarts = 5\nrole = 'file'")
    env = {"NODELAUNCH_MAX_RESTARTS": "7", "NODELAUNCH_ROLE": "variable"}
    assert box.run("--role=typed", "--no_standby", box.script("dump()"), env=env).status == 0
    seen = box.dumps()
    assert list(seen) == [0, 1, 2]
    assert [seen[0]["env"][n] for n in ("TORCHELASTIC_MAX_RESTARTS", "ROLE_NAME")] == ["7", "typed"]


@pytest.mark.parametrize("command", [[], ["run"], ["submit"]])
def test_dry_run_says_where_each_value_came_from(box, project, command):
    project("grace = 7\nenv = { TOKEN = 'hush-hush' }")
    job = box.run(*command, "--dry_run", box.script(""), env={"NODELAUNCH_LINGER": "1"})
    assert job.status == 0 and "hush" not in job.err
    assert "--dry_run is from the command line" in job.err
    assert "--linger=1 is from NODELAUNCH_LINGER" in job.err
    assert "--grace=7 is from pyproject.toml: grace" in job.err


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("max_restart = 3", 'unknown key "max_restart"; did you mean max_restarts?'),
        ("GRACE = 3", "did you mean grace?"),
        ("gpus_per_nod = 3", "did you mean gpus_per_node?"),
        ("grace = 'soon'", "pyproject.toml: grace: expected a number of seconds"),
        ("max_restarts = true", "max_restarts: expected a whole number"),
        ("log_dir = '$HOME/logs'", "no shell expands"),
        ("[nodelaunch]", "write [tool.nodelaunch]"),
        ("log_dir = logs", "line 2"),
        ("log_dir = 'a'\nlog-dir = 'b'", "are one flag"),
        ("module = true\nno_python = true", "--module (from pyproject.toml: module) and"),
    ],
)
def test_bad_file_is_refused(box, project, text, phrase):
    project(text)
    assert_refused(box, box.start(box.script("ready()")), "pyproject.toml", phrase)


def test_bad_variable_is_refused_and_a_mistyped_one_warned_of(box):
    script = box.script("")
    assert_refused(box, box.start(script, env={"NODELAUNCH_GRACE": "x"}), "NODELAUNCH_GRACE: ")
    env = {"NODELAUNCH_MAX_RESTART": "1", "NODELAUNCH_PARTITION": "a", "NODELAUNCH_MY_OWN": "1"}
    job = box.run("-q", script, env=env)
    assert job.status == 0 and job.err.endswith("did you mean NODELAUNCH_MAX_RESTARTS?\n")
    assert job.err.count("\n") == 1


@pytest.mark.parametrize("kind", [Spec, *FLAGS.values()])
def test_no_flag_has_the_name_of_a_variable_that_is_in_use(kind):
    source = "".join(path.read_text() for path in Path(nodelaunch.__file__).parent.rglob("*.py"))
    in_use = {name.lower() for name in re.findall(r"NODELAUNCH_([A-Z][A-Z_]+)", source)}
    assert "rank_state" in in_use and in_use - RESERVED <= {
        "nnodes",
        "termination_log",
    }  # two flags
    assert not RESERVED & kind.declared().keys()


def test_every_flag_of_the_agent_can_be_given_by_its_variable(project):
    texts = ("2", "gpu", "warn", "info", "node", "spawn", "null", "default", "a=b", "USR1", "1")
    for name, option in Spec.declared().items():
        text = next(filter(option.accepts, texts))
        spec = parse(Spec, ["--dry_run", "x.py"], {f"NODELAUNCH_{name.upper()}": text})
        assert name == "no_defaults" or spec.given[name] == (text,)


def test_values_are_typed_as_toml_would_have_them(project):
    project("""
        tee = true
        no_standby = false
        preload = ["torch", "numpy"]
        fail_on = ["nan", "a,b"]
        rdzv_conf = { join_timeout = 9 }
        launcher_args = ["-o", "A b"]
        hang_timeout = 1.5
    """)
    spec = parse(RunSpec, ["x.py"], {})
    assert (spec.tee, spec.no_standby, spec.preload) == ({-1: 3}, False, ("torch", "numpy"))
    assert [pattern.pattern for pattern in spec.fail_on] == ["nan", "a,b"]
    assert (spec.rdzv_conf, spec.launcher_args) == ({"join_timeout": "9"}, ["-o", "A b"])
    assert spec.hang_timeout == 1.5


@pytest.mark.parametrize(
    ("kind", "default", "typed"),
    [
        (Spec, "nproc_per_node = 8", f"--world_info={world_info({'a': [0]})}"),
        (Spec, "nnodes = 4", "--standalone"),
        (Spec, "standalone = true", "--nnodes=2"),
        (Spec, "preload = 'torch'", "--no_python"),
        (Spec, "quiet = true", "--log_level=debug"),
        (Spec, "json = true", "--grace=1"),
        (Spec, "grace = 1", "--no_defaults"),
        (RunSpec, "hostfile = 'hosts'", "--host=a"),
        (RunSpec, "nproc_per_node = 8", "--num_gpus=2"),
        (SubmitSpec, "wait = true", "--script_only"),
        (SubmitSpec, "gpus_per_node = 8", "--gres=gpu:2"),
        (CheckSpec, "on_event = 'page me'", "--timeout=1"),
        (CheckSpec, "hostfile = 'hosts'", "--host=a"),
        (LogsFlags, "host = 'a,b'", "--follow"),
        (StopFlags, "all = true", "--json"),
    ],
)
def test_default_yields_where_it_does_not_fit(project, kind, default, typed):
    project(default)
    assert len(parse(kind, [typed, "x.py"], {}).given) == 1


def test_file_is_found_from_below_and_its_paths_are_relative_to_it(box, project):
    project("log_dir = 'logs'")
    box.write("a/pyproject.toml", "[project\ndependencies = ['nodelaunch']")
    script = box.script("")
    assert box.run(script, cwd=box.path / "a").status == 0
    box.write("other/.git", "")
    assert box.run(script, cwd=box.path / "other").status == 0
    assert len(list(box.path.glob("**/result.json"))) == len(os.listdir(box.path / "logs")) == 1


def test_file_that_anyone_could_have_left_is_not_obeyed(box, project):
    need_root()
    os.chown(project("on_event = 'touch marks/ran'"), 65534, 65534)
    box.path.chmod(0o1777)
    assert_refused(box, box.start(box.script("ready()")), "another user", "--no_defaults")


def test_nested_launch_does_not_inherit_the_layout(box, project):
    project("nproc_per_node = 2\nsnapshot_dir = 'snapshots'\nno_standby = true")
    box.script("dump()", "inner.py")
    source = f"""
        import subprocess
        RANK or subprocess.run({[*LAUNCHER, "inner.py"]}, check=True)
        RANK or subprocess.run({[*LAUNCHER, "--dry_run", "inner.py"]}, check=True)
    """
    env = {"NODELAUNCH_MASTER_PORT": "0", "PET_NPROC_PER_NODE": "3", "NODELAUNCH_GRACE": "9"}
    job = box.run(box.script(source), env=env)
    assert job.status == 0 and [d["env"]["WORLD_SIZE"] for d in box.dumps().values()] == ["1"]
    assert re.findall(r"--(\w+)\S* is from", job.err) == ["dry_run", "grace", "no_standby"]


def test_submitted_job_has_the_defaults_of_its_submission(box, project):
    project("max_restarts = 4\npartition = 'a'\ntime = '1:00'")
    box.write("job.toml", "partition = 'b'\n[roles.x]\ncommand = 'true'")
    script = box.run("submit", "--script_only", "job.toml").out
    assert all(word in script for word in ("--partition=b", "--time=1:00", "--max_restarts=4"))
    assert not parse(Spec, ["x.py"], {"NODELAUNCH_WARNING": ""}).given


def test_false_from_python_overrules_a_default(box, project, slurm_cluster):
    project("exclusive = true\npartition = 'absent'\ntime = '1:00'")
    program = box.write(
        "submit.py",
        "import nodelaunch as nl\nnl.wait(nl.submit('train.py', exclusive=False, partition=False))",
    )
    box.script("")
    assert box.spawn([*slurm_cluster.on("login"), sys.executable, program]).wait() == 0
    (script,) = (path.read_text() for path in box.path.glob("nodelaunch-jobs/*/job.sbatch"))
    assert "--time=1:00" in script and not re.search("--exclusive|--partition", script)


def test_false_from_python_overrules_a_job_file_too(box):
    path = box.write("job.toml", "time = '1:00'\npartition = 'p'\n[roles.a]\ncommand = 'true'")
    spec, _ = complete(SubmitSpec.from_values({"partition": False}, [path]), {})
    assert (spec.partition, spec.time) == (None, "1:00")


def test_false_in_launch_overrules_the_default_of_a_flag_with_a_value(box, project):
    project("log_prefix = 'from the file '")
    call = "import nodelaunch as nl; nl.launch(print, ['x'], 1); nl.launch(print, ['y'], 1, {})"
    job = box.spawn([sys.executable, "-c", call.format("log_prefix=False")])
    assert job.wait() == 0 and job.out == "from the file x\ny\n"


def test_other_commands_take_defaults_too(box):
    assert json.loads(box.run("status", env={"NODELAUNCH_JSON": "1"}).out)["jobs"] == []
