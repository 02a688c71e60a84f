"""The command lines that start an agent on a host. Only paths appear in them, and those quoted."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence

from nodelaunch.spec.commandflags import HYDRA, RunSpec
from nodelaunch.spec.hostfile import Host
from nodelaunch.system.machine import slurm_version
from nodelaunch.system.spawn import own_python

PROGRAMS = {"ssh": "ssh", "pdsh": "pdsh", "slurm": "srun", "openmpi": "mpirun"}
PROGRAMS |= dict.fromkeys(HYDRA, "mpiexec.hydra")
_LOGIN = ("HOME", "LANG", "LOGNAME", "PATH", "SHELL", "USER")
# Where hosts share a pipe, nothing else would tell the driver that one of them has ended.
_SAY_CLOSED = """printf '\\n@nl@%s . {"is":"closed","code":%s}\\n' "$token" "$code\""""


def agent_command(spec: RunSpec, workdir: str) -> list[str]:
    """The host's token goes after it."""
    python, *arguments = own_python("nodelaunch.remote.agent")
    command = [spec.python or python, *arguments]
    if not spec.venv_script:
        return command
    activate = (
        'nl_script=$0 nl_command=("${@:2}"); cd "$1"; set --; . "$nl_script" </dev/null >&2 || '
        '{ echo "--venv_script $nl_script failed" >&2; exit 125; }; exec "${nl_command[@]}"'
    )
    return ["bash", "-c", activate, os.path.join(".", spec.venv_script), workdir, *command]


def login_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """For an agent on the driver's own host. It keeps what it needs to start, and its GPUs."""
    kept = ("NODELAUNCH_", "LD_LIBRARY_PATH", "CUDA_VISIBLE", "HIP_VISIBLE", "ROCR_VISIBLE")
    return {n: v for n, v in environ.items() if n in _LOGIN or n.startswith(kept)}


def ssh_options(spec: RunSpec) -> list[str]:
    # BatchMode turns each prompt into an error. Silence is for --lost_timeout to judge.
    options = ["-o", "BatchMode=yes", "-o", "ServerAliveInterval=0", "-T", "-x"]
    return options + (["-p", str(spec.ssh_port)] if spec.ssh_port else [])


def ssh(spec: RunSpec, host: Host, command: Sequence[str]) -> list[str]:
    options = [*(spec.launcher_args or ()), *ssh_options(spec)]
    return ["ssh", *options, host.target, f"exec {shlex.join(command)}"]


def mpirun(spec: RunSpec, host: Host, command: Sequence[str], scratch: str) -> list[str]:
    """One for each host: mpirun gives stdin to one rank, and cuts lines where it likes."""
    options = ["--bind-to", "none", "--mca", "plm_rsh_args", " ".join(ssh_options(spec))]
    # Otherwise several mpiruns race to make the same folder.
    options += ["--mca", "orte_local_tmpdir_base", scratch]
    options += ["--allow-run-as-root"] if os.geteuid() == 0 else []
    return ["mpirun", *options, *(spec.launcher_args or ()), "-n", "1", "-H", host.target, *command]


def hydra(spec: RunSpec, host: Host, command: Sequence[str]) -> list[str]:
    """One for each host, as with mpirun. As over ssh, our variables and our folder stay behind."""
    options = ["-genvnone", *(spec.launcher_args or ()), "-hosts", host.target, "-wdir", "/"]
    return ["mpiexec.hydra", *options, "-n", "1", *command]


def hydra_variables(spec: RunSpec, environ: Mapping[str, str]) -> dict[str, str]:
    names = ("HYDRA_LAUNCHER_EXTRA_ARGS", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS")
    uses_ssh = not any(name in environ for name in ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"))
    for_ssh = dict.fromkeys(names, " ".join(ssh_options(spec))) if uses_ssh else {}
    # Otherwise Intel MPI would bind the whole agent to a few cores.
    return {**for_ssh, "I_MPI_PIN": "off", **environ}


def srun(
    spec: RunSpec, hosts: Sequence[Host], command: Sequence[str], environ: Mapping[str, str]
) -> list[str]:
    count = len(hosts)
    options = [f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1", "--cpu-bind=none"]
    options += [f"--nodelist={','.join(host.name for host in hosts)}", "--input=all"]
    # The driver decides when the job ends. And as over ssh, most variables stay behind.
    options += ["--kill-on-bad-exit=0", "--wait=0", "--no-kill"]
    options += [f"--export={','.join(_LOGIN)}"]
    if "SLURM_JOB_ID" in environ and not () < slurm_version(environ) < (20, 11):
        options += ["--overlap", "--whole"]  # Older versions of Slurm behave so by default.
    wrapper = (
        'trap : HUP INT TERM USR1 USR2; token=$SLURMD_NODENAME; "$@" "$token"; code=$?; '
        f"{_SAY_CLOSED}; exit $code"
    )
    return ["srun", *options, *(spec.launcher_args or ()), "/bin/sh", "-c", wrapper, "sh", *command]


def pdsh(spec: RunSpec, hosts: Sequence[Host], command: Sequence[str]) -> list[str]:
    options = ["-R", "ssh", "-S", "-N", "-f", str(len(hosts)), *(spec.launcher_args or ())]
    remote = shlex.join(command).replace("%", "%%")
    return ["pdsh", *options, "-w", ",".join(host.target for host in hosts), f"exec {remote} %n"]


def pdsh_variables(spec: RunSpec, environ: Mapping[str, str], scratch: str) -> dict[str, str]:
    appended = [environ.get("PDSH_SSH_ARGS_APPEND", ""), *ssh_options(spec)]
    path = f"{scratch}:{environ.get('PATH', os.defpath)}"
    return {"PDSH_SSH_ARGS_APPEND": " ".join(appended).strip(), "PATH": path}


# pdsh gives its commands no stdin, and the spec must not travel as an argument. So it finds this
# ahead of ssh on its PATH, beside a link to each host's pipe.
PDSH_SSH = f"""#!/bin/sh
for last; do :; done
token=${{last##* }} PATH=${{PATH#*:}}
ssh "$@" <"${{0%/*}}/$token"
code=$?
{_SAY_CLOSED}
exit $code
"""
