"""Where this node's snapshots go on disk, and where they come from."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping

from nodelaunch.config.spec import Spec
from nodelaunch.errors import LaunchError
from nodelaunch.snapshot import folder
from nodelaunch.wording import plain_name, quoted


class SnapshotFolders:
    """--snapshot_dir if there is one, or else a folder in the job's own. A job in the foreground
    has no folder, and gets one only when its state would otherwise be lost.
    """

    def __init__(self, spec: Spec, environ: Mapping[str, str], task: str, job_folder: str) -> None:
        self.run = folder.identify_run(spec, task)
        self.source = folder.find_source(spec.resume_from, self.run) if spec.resume_from else ""
        self.is_own = not spec.snapshot_dir
        self.is_lasting = bool(spec.snapshot_dir or job_folder)  # it is written as the job runs
        self.path = self.job = ""  # until `settle`
        self._environ, self._job_folder = environ, job_folder
        self._base = os.path.abspath(spec.snapshot_dir) if spec.snapshot_dir else ""

    def check(self) -> None:
        if self._base:
            with self._explained():
                folder.check_owner(folder.find_folder(self._base, self.run), self.run)

    def claim(self, job: str) -> None:
        """For as long as this process or its fork lives. `job` is the same on all of its nodes."""
        self.job = job
        if self._base:
            with self._explained():
                self.path = folder.claim_folder(self._base, self.run, job).folder

    def settle(self, job_number: int) -> None:
        """Name the folder, if --snapshot_dir has not. Its first write makes it."""
        if self.path:
            return
        self.job = self.job or f"{job_number:x}"
        parent = self._job_folder
        if not (parent and os.access(parent, os.W_OK)):  # not every host of `run` need have it
            name = plain_name(os.path.basename(self.run.script))
            parent = f"{self._home()}/{name}-{job_number:x}"
        self.path = os.path.join(parent, "snapshots", *self.run._replace(task="").subfolders)

    def _home(self) -> str:
        jobs = "nodelaunch-jobs"
        if os.access(jobs if os.path.exists(jobs) else ".", os.W_OK):
            with contextlib.suppress(FileNotFoundError):  # the current folder has been removed
                return os.path.abspath(jobs)
        state = self._environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        return f"{state}/nodelaunch/{jobs}"

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            path = quoted(error.filename or self._base, 300)
            why = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            problem = f"--snapshot_dir: cannot use {path} ({why})"
            raise LaunchError(f"{problem}; name a folder that you may read and write") from None
