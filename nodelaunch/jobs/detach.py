"""--detach: leaves a job in the background, out of reach of the terminal."""

from __future__ import annotations

import os
import signal
import sys
import time
import traceback
from collections.abc import Callable

from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.jobs.entries import Record, hold_folder, make_folders, name_job_folder
from nodelaunch.remote.hosts import Launch
from nodelaunch.spec.envfile import Setting
from nodelaunch.spec.variables import JOB_FOLDER, JOB_IDENTITY, RESULT_FOLDER
from nodelaunch.system.files import read_text, remove_folder, write_json
from nodelaunch.system.processes import read_process
from nodelaunch.system.signals import STOPPING
from nodelaunch.system.tree import send_signal
from nodelaunch.wording import status_of


def detach(run: Callable[[Launch], int], launch: Launch) -> int:
    """Returns once the ranks are starting, or with the error that kept them from it."""
    name = launch.spec.name or os.path.basename(launch.spec.words[0])
    folder = name_job_folder(launch.spec.job_dir, name)
    make_folders(folder, launch.environ)
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        status = LAUNCH_FAILED
        try:
            status = _in_background(run, launch, name, folder, writer)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(status)
    os.close(writer)
    child = read_process(pid)
    for signum in STOPPING:  # Until the job has started, Ctrl-C must still stop it.
        if child and signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, lambda signum, _: send_signal(child, signum))
    if id := os.read(reader, 100).decode():
        print(f"job {id} runs in the background; its output is in {folder}/output.log")
        return 0
    status = status_of(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    print(read_text(f"{folder}/output.log"), file=sys.stderr)
    remove_folder(folder)
    return status


def _in_background(
    run: Callable[[Launch], int], launch: Launch, name: str, folder: str, tell: int
) -> int:
    os.setsid()
    hold_folder(folder)
    log = os.open(f"{folder}/output.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    for target, fd in enumerate((os.open(os.devnull, os.O_RDONLY), log, log)):
        os.dup2(fd, target)
    me = read_process(os.getpid())
    assert me
    id = f"run-{folder[-4:]}{os.urandom(1).hex()}"
    record = Record("run", id, name, folder, time.time(), (), os.uname().nodename, *me.identity)

    def on_start() -> None:
        record.save(launch.environ)
        os.write(tell, id.encode())

    environ = {**launch.environ, RESULT_FOLDER: folder}
    told = (Setting(JOB_FOLDER, folder), Setting(JOB_IDENTITY, f"{id} {name}"))
    launch = launch._replace(settings=[*launch.settings, *told])
    try:
        status = run(launch._replace(environ=environ, on_start=on_start, job_folder=folder))
    except (LaunchError, OSError) as error:
        print(f"nodelaunch: {error}", file=sys.stderr, flush=True)
        return error.status if isinstance(error, LaunchError) else LAUNCH_FAILED
    write_json(f"{folder}/status", status)
    return status
