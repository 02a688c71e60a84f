"""A standby's imports: it takes the steps of worker/importlog.py, and leaves out what it must.

An import cannot be undone. So a standby that meets an obstacle only goes on to find the modules
that depend on it, and then exits. The next one leaves them all out.
"""

from __future__ import annotations

import _thread
import os
import sys

from . import process
from .compiling import probe_compiler
from .libraries import is_installed, is_native
from .settings import read_settings
from .watching import ALL, contents, keeps_environment, watch_loads, watch_variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterator, Sequence
    from importlib.machinery import ModuleSpec
    from typing import Any, NoReturn

    from .importlog import Step
    from .watching import Load

# Native code reads variables where we cannot see it. These are the known libraries'.
_NATIVE = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NPY_", "ARROW_", "ATEN_", "GLOG_"),
    *("CUDA", "HIP_", "ROCR_", "HSA_", "PYTORCH_", "TORCH_CPP_", "TORCH_SHOW_", "LD_"),
)
# These keep RANK in rank_zero_only.rank and nowhere else, so a spare can put it in later.
_KEEPERS_OF_RANK = ("lightning.fabric.utilities.rank_zero", "lightning_fabric.utilities.rank_zero")
_path_finder: Any = sys.modules["_frozen_importlib_external"].PathFinder


class _LeftOut(BaseException):
    """Not an Exception, or a library would take the module for missing, and do without it."""


class EarlyImports:
    def __init__(
        self,
        on_obstacle: Callable[[list[str], str], object],
        leave: Callable[[], NoReturn],
    ) -> None:
        """`on_obstacle` gets the modules that must be left out, and why, if that is news."""
        self._on_obstacle, self._leave = on_obstacle, leave
        self.steps: list[Step] = []
        self.is_spoilt = False  # True once an import was broken off, which cannot be undone.
        self._left_out: set[str] = set()
        self._asked: list[str] = []  # The modules that the present import has asked for.
        self._loading: list[str] = []  # The modules that are being loaded, outermost first.
        self._loaded: list[str] = []
        self._reads: set[str] = set()
        # Size and time of each module's file, and of site-packages.
        self._stamps: dict[str, object] = {}
        self._origins: dict[str, str] = {}  # Where each top-level module was found.
        self._thread = _thread.get_ident()

    def take(self, step: Step, unknown: Collection[str], left_out: Collection[str]) -> None:
        self.steps.append(step)
        self._left_out.update(left_out)
        self._unknown, self._unsure = unknown, step["unsure"]
        self._stamps = {entry: process.stamp(entry) for entry in _library_folders()} | self._stamps
        undoings = [watch_loads(self._around_load), watch_variables(self._on_read)]
        for _ in _as_in_the_script(step):
            self._path = list(sys.path)
            self._import(step["module"], step.get("names", ()))
            for part in step["parts"] if self._is_left_out() else ():
                if isinstance(part, dict):
                    process.set_variables(part)
                elif part not in sys.modules:
                    self._import(part)
        for undo in undoings:
            undo()

    def probe_compiler(self, kinds: Collection[str]) -> None:
        for _ in _as_in_the_script(self.steps[-1]) if kinds and self.steps else ():
            probe_compiler(kinds)

    def find_stale(self, moved: Collection[str]) -> str:
        """Why the script's own imports would now give something else; empty if they would not.
        `moved` are the launcher's variables that the standby had other values for.
        """
        if self.is_spoilt:
            return "its standby was finding out what it cannot import"
        if read := self._reads.intersection(moved):
            return f"a library has read {min(read)}, which has changed"
        for file, old in self._stamps.items():
            if process.stamp(file) != old:
                return f"{file} has changed"
        for step in self.steps:
            for file, settings in step["sources"].items():
                if read_settings(file) != settings:
                    return f"{file} now sets other variables or paths"
        front = list({entry for step in self.steps for entry in step["path"][0]})
        for name, origin in self._origins.items():
            if (found := _path_finder.find_spec(name, front)) and found.origin not in (
                None,
                origin,
            ):
                return f"{found.origin} now hides {origin}"
        return ""

    def take_rank(self, rank: int) -> None:
        for name in _KEEPERS_OF_RANK:
            if name in self._loaded:
                sys.modules[name].rank_zero_only.rank = rank

    def _is_left_out(self) -> bool:
        """Whether what was last asked for is, or a package that holds it."""
        names = [name.split(".") for name in self._asked]
        prefixes = (".".join(name[: n + 1]) for name in names for n in range(len(name)))
        return not self._left_out.isdisjoint(prefixes)

    def _import(self, module: str, names: Sequence[str] = ()) -> None:
        # What a lazy package makes of `names` is not known, so they are left out by name.
        self._asked = [f"{module}.{name}" for name in names] or [module]
        if self._is_left_out():
            return
        had_gpu, count = process.has_opened_gpu(), len(self._loaded)
        self._reads.discard(ALL)
        try:
            streams = _random_streams() if self.steps[-1]["is_seeded"] else {}
            __import__(module, fromlist=names)
        except _LeftOut:
            return
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            ran = _modules_in(error)
            # A module that is simply missing has changed nothing.
            if ran or not isinstance(error, ModuleNotFoundError):
                self._leave_out(ran, f"{[module, *ran][-1]} raises {type(error).__name__}")
            return
        if process.has_opened_gpu():
            self._check_gpu(module)
            if not had_gpu and (name := self._unsure_native()):
                self._leave_out([], f"{module} starts CUDA, and the script computes {name}")
        if streams and not streams.items() <= _random_streams().items():
            self._leave_out([], f"{module} draws random numbers, after the script may have seeded")
        if process.children():
            self._leave_out([], f"{module} starts a process")
            self._leave()
        if ALL in self._reads and keeps_environment(self._loaded[count:]):
            self._leave_out([], f"{module} keeps a copy of the environment")

    def _around_load(self, spec: ModuleSpec, load: Load) -> object:
        if _thread.get_ident() != self._thread:
            return load(spec)
        self._check_gpu_so_far()
        self._loading.append(spec.name)
        try:
            self._check_module(spec)
            module = load(spec)
            self._loaded.append(spec.name)
            self._check_gpu_so_far()
            return module
        finally:
            self._loading.pop()

    def _check_module(self, spec: ModuleSpec) -> None:
        if spec.name in self._left_out:
            self._break_off("")
        if not (spec.has_location and spec.origin):
            return
        if is_native(spec) and (name := self._unsure_native()):
            self._break_off(f"{spec.name} may read {name}, which the script computes")
        self._stamps[spec.origin] = process.stamp(spec.origin)
        # Its package has already passed the checks below.
        if spec.name.partition(".")[0] in self._origins:
            return
        if not (self.steps[-1].get("is_named") or self._is_libraries(spec.origin)):
            self._break_off(f"{spec.name} is your own code, in {spec.origin}")
        if "." not in spec.name:
            self._origins[spec.name] = spec.origin

    def _is_libraries(self, file: str) -> bool:
        """Installed, or generated a moment ago in a folder that a library has put on the path."""
        folder = os.path.dirname(file)
        return is_installed(file) or (folder in sys.path and folder not in self._path)

    def _on_read(self, name: str) -> None:
        if _thread.get_ident() != self._thread or not self._loading:
            return
        reader = self._loading[-1]
        if name == "RANK" and reader in _KEEPERS_OF_RANK:
            return
        if name in self._unsure:
            self._break_off(f"{reader} reads {name}, which the script computes")
        if name in self._unknown:
            self._break_off(f"{reader} reads {name}, which is not known until the restart")
        self._reads.add(name)

    def _unsure_native(self) -> str:
        return next((name for name in self._unsure if name.startswith(_NATIVE)), "")

    def _check_gpu_so_far(self) -> None:
        if self._loading and contents(sys.modules.get("torch.cuda")).get("_initialized"):
            self._check_gpu(self._loading[-1])

    def _check_gpu(self, module: str) -> None:
        """The running rank may need that memory, so this standby does not stay another moment."""
        if process.has_gpu_context():
            self._leave_out(self._loading, f"{module} takes GPU memory")
            self._leave()

    def _break_off(self, why: str) -> NoReturn:
        self._leave_out(self._loading, why)
        raise _LeftOut

    def _leave_out(self, modules: list[str], why: str) -> None:
        self.is_spoilt = True
        self._left_out.update(self._asked, modules)
        self._on_obstacle([*self._asked, *modules], why)


def _modules_in(error: BaseException) -> list[str]:
    """Those that were running when it was raised, outermost first."""
    found, at = [], error.__traceback__
    while at:
        if at.tb_frame.f_code.co_name == "<module>":
            found.append(str(at.tb_frame.f_globals.get("__name__")))
        at = at.tb_next
    return found


def _random_streams() -> dict[str, object]:
    """The state of each global one that there is."""
    __import__("random")  # Nearly every known library imports it anyway.
    streams: dict[str, object] = {"random": sys.modules["random"].getstate()}
    if numpy := sys.modules.get("numpy.random"):
        streams["numpy"] = numpy.get_state()[1].tobytes(), numpy.get_state()[2]
    if torch := sys.modules.get("torch"):
        streams["torch"] = tuple(torch.default_generator.get_state().tolist())
    return streams


def _library_folders() -> list[str]:
    return [entry for entry in sys.path if str(entry).endswith("-packages")]


def _as_in_the_script(step: Step) -> Iterator[None]:
    """Runs a loop's body once, with the process as the script had it at this import."""
    variables, cwd, (front, back) = step["variables"], os.getcwd(), step["path"]
    before = {name: value for name, value in os.environ.items() if name in variables}
    process.set_variables(variables)
    sys.path[:] = [*front, *sys.path, *back]
    if os.path.isdir(step["cwd"]):
        os.chdir(step["cwd"])
    yield
    os.chdir(cwd)
    for entry in (*front, *back):
        sys.path.remove(entry)
    process.set_variables({name: before.get(name) for name in variables})
