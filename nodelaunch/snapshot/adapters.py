"""How the state of each kind of object is got and put back. Modules and optimizers get the keys
that torch's `get_state_dict` gives them, so that a piece has the same name under any parallelism.
"""

from __future__ import annotations

import functools
import inspect
import random
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from nodelaunch.errors import SnapshotError
from nodelaunch.snapshot.gpu import present_gpu
from nodelaunch.snapshot.pieces import DICTS, Path, describe


class Adapter:
    kind = "other"

    def __init__(self, name: str, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        self.name, self.get, self.put = name, get, put

    def current(self) -> Any:
        """The state before a load, whose tensors are then filled in place."""
        return self.get()

    def narrow(self, saved: Any, current: Any, partial: Collection[Path]) -> Any:
        """What this rank takes of a state that was put together from all ranks' own. Only some of
        them had the `partial` paths, as with the stages of a pipeline.
        """

        def keep(saved: Any, current: Any, path: Path) -> Any:
            if not (type(saved) in DICTS and isinstance(current, Mapping)):
                return saved
            keys = (key for key in saved if key in current or (*path, key) not in partial)
            return type(saved)((k, keep(saved[k], current.get(k), (*path, k))) for k in keys)

        return keep(saved, current, (self.name,)) if partial else saved

    def parameter_of(self, path: Path) -> torch.Tensor | None:
        """The parameter that the tensor at `path` is, or is the optimizer's state of."""
        return None

    def is_weight(self, path: Path, tensor: torch.Tensor) -> bool:
        """An object of the script's own may hold a model, and does not say so."""
        return self.kind == "other" and tensor.is_floating_point() and tensor.dim() > 1

    def must_be_finite(self, path: Path) -> bool:
        """Of a weight."""
        return "weight" in str(path[-1])


class Checkpoint(Adapter):
    """A part of a framework's checkpoint. The framework loads it, and so nothing is put back."""

    kind = "checkpoint"

    def __init__(self, name: str, get: Callable[[], Any]) -> None:
        super().__init__(name, get, lambda _: None)

    def is_weight(self, path: Path, tensor: torch.Tensor) -> bool:
        is_zeros_part = "fp32" in str(path[-2:])  # ZeRO keeps its weights in flat partitions.
        is_matrix = tensor.dim() > 1 and "weight" in str(path[-1])
        return tensor.is_floating_point() and (is_matrix or is_zeros_part)

    def must_be_finite(self, path: Path) -> bool:
        return True


class Module(Adapter):
    kind = "module"

    def __init__(
        self, name: str, module: nn.Module, only: Collection[torch.Tensor] | None = None
    ) -> None:
        """`only` are the tensors that it saves, if those are not all."""
        super().__init__(name, self._get, self._put)
        self.wrapped = module
        while True:
            if isinstance(module, DistributedDataParallel):
                module = module.module
            elif "_orig_mod" in module._modules:  # torch.compile
                module = module.get_submodule("_orig_mod")
            else:
                break
        self._module = module
        # Detaching each tensor would cost more than the rest of a save's bookkeeping.
        can_keep_vars = "keep_vars" in inspect.signature(module.state_dict).parameters
        self._options: dict[str, Any] = {"keep_vars": True} if can_keep_vars else {}
        self.parameters: dict[str, torch.Tensor] = {}
        self._keys: set[str] | None = None
        if only is not None:
            ids = set(map(id, only))
            named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers())
            self._keys = {_plain_key(key) for key, tensor in named if id(tensor) in ids}

    def find_parameters(self) -> None:
        named = self._module.named_parameters(remove_duplicate=False)
        self.parameters = {_plain_key(key): parameter for key, parameter in named}

    def parameter_of(self, path: Path) -> torch.Tensor | None:
        return self.parameters.get(path[1])

    def _get(self) -> dict[str, Any]:
        state = self._module.state_dict(**self._options)
        state = {key.replace("_orig_mod.", ""): value for key, value in state.items()}
        return state if self._keys is None else {k: v for k, v in state.items() if k in self._keys}

    def is_weight(self, path: Path, tensor: torch.Tensor) -> bool:
        return self.parameter_of(path) is not None

    def must_be_finite(self, path: Path) -> bool:
        return True

    def narrow(self, saved: Any, current: Any, partial: Collection[Path]) -> Any:
        if missing := [key for key in current if key not in saved]:
            raise SnapshotError(
                f"the snapshot has no {describe((self.name, missing[0]))}, so it is of another "
                "model; start afresh with another --snapshot_dir"
            )
        return {key: saved[key] for key in current}

    def _put(self, saved: dict[str, Any]) -> None:
        module = self._module
        own = {*map(id, module.parameters()), *map(id, module.buffers())}
        is_in_place = all(id(value) in own for value in saved.values())
        # With many submodules load_state_dict() takes seconds, so it runs only if it has work.
        has_code = type(module).load_state_dict is not nn.Module.load_state_dict
        has_code = has_code or any(map(_acts_on_load, module.modules()))
        if has_code or not is_in_place:
            state = module.state_dict(**self._options)
            for key in list(state):
                if (plain := key.replace("_orig_mod.", "")) in saved:
                    state[key] = saved[plain]
                else:
                    del state[key]
            module.load_state_dict(state, *(() if self._keys is None else (False,)))


def _acts_on_load(module: nn.Module) -> bool:
    is_torchs = type(module)._load_from_state_dict.__module__.startswith("torch.nn.")
    has_hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return bool(has_hooks) or not is_torchs


def _plain_key(key: str) -> str:
    for wrapper in ("_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module."):
        key = key.replace(wrapper, "")
    return key


class Optimizer(Adapter):
    """Its groups are kept in a tuple, so that they are never cut into pieces."""

    kind = "optimizer"

    def __init__(self, name: str, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(name, self._get, self._put)
        self.given = optimizer
        # ZeRO keeps this rank's part in an optimizer of its own.
        local = vars(optimizer)["optim"] if _is_zero(optimizer) else optimizer
        self._local: torch.optim.Optimizer = local
        self.modules: Sequence[Module] = ()
        self._ids: list[int] = []
        self._named: dict[str, torch.Tensor] = {}

    @property
    def parameters(self) -> dict[str, torch.Tensor]:
        """By name, in the optimizer's order. One that is in no module is named by its place."""
        own = [parameter for group in self._local.param_groups for parameter in group["params"]]
        if (ids := list(map(id, own))) != self._ids:
            found: dict[int, tuple[str, str]] = {}
            for module in self.modules:
                module.find_parameters()
                for key, parameter in module.parameters.items():
                    found.setdefault(id(parameter), (module.name, key))
            is_mixed = len({found[each][0] for each in ids if each in found}) > 1
            names = {each: ".".join(name) if is_mixed else name[1] for each, name in found.items()}
            self._ids = ids
            self._named = {names.get(id(each), str(place)): each for place, each in enumerate(own)}
        return self._named

    def parameter_of(self, path: Path) -> torch.Tensor | None:
        return self._named.get(path[2])

    def _get(self) -> dict[str, Any]:
        _copy_settings(self.given, self._local)
        names, state = list(self.parameters), self._local.state_dict()
        groups = ({**g, "params": [names[i] for i in g["params"]]} for g in state["param_groups"])
        by_name = {names[i]: state["state"][i] for i in sorted(state["state"])}
        return {**state, "state": by_name, "param_groups": tuple(groups)}

    def narrow(self, saved: Any, current: Any, partial: Collection[Path]) -> Any:
        group_of = {name: group for group in saved["param_groups"] for name in group["params"]}
        if missing := [name for name in self._named if name not in group_of]:
            raise SnapshotError(
                f"in the snapshot, {self.name} does not train {missing[0]}; leave it out of the "
                "State to restore only the rest, or start afresh with another --snapshot_dir"
            )
        groups = []
        for place, group in enumerate(current["param_groups"]):
            same_place = saved["param_groups"][place : place + 1] or [group]
            settings = group_of[group["params"][0]] if group["params"] else same_place[0]
            groups.append(settings | {k: group[k] for k in ("params", "param_names") if k in group})
        state = {name: saved["state"][name] for name in self._named if name in saved["state"]}
        return {**saved, "state": state, "param_groups": tuple(groups)}

    def _put(self, saved: dict[str, Any]) -> None:
        places = {name: place for place, name in enumerate(self._named)}
        state = {places[name]: value for name, value in saved["state"].items()}
        groups = [{**g, "params": [places[n] for n in g["params"]]} for g in saved["param_groups"]]
        self._local.load_state_dict({**saved, "state": state, "param_groups": groups})
        _copy_settings(self._local, self.given)

    def make_state(self) -> None:
        """For DTensors that are not shaped like their parameter, and so cannot be made here."""
        from torch.distributed.checkpoint.state_dict import _init_optim_state

        _init_optim_state(self._local)


def _copy_settings(source: torch.optim.Optimizer, target: torch.optim.Optimizer) -> None:
    if source is not target:
        for theirs, ours in zip(source.param_groups, target.param_groups, strict=True):
            ours.update({key: value for key, value in theirs.items() if key != "params"})


class Loader(Adapter):
    """A StatefulDataLoader."""

    kind = "loader"

    def __init__(self, name: str, loader: Any) -> None:
        super().__init__(name, loader.state_dict, self._put)
        self._loader = loader

    def current(self) -> Any:
        return None  # To ask for its state would start its workers.

    def _put(self, saved: Any) -> None:
        """Each new iterator draws a seed. The run that is resumed had drawn this one before it
        saved, so the next iterator must leave the generators as it finds them.
        """
        loader = self._loader
        loader.load_state_dict(saved)

        def resume_iterator() -> object:
            del loader._get_iterator
            states = [(generator, generator.get()) for generator in global_generators()]
            try:
                return loader._get_iterator()
            finally:
                for generator, state in states:
                    if state is not None:
                        generator.put(state)

        loader._get_iterator = resume_iterator


class Generator(Adapter):
    kind = "generator"

    def current(self) -> Any:
        return None


def global_generators() -> list[Adapter]:
    """A generator that is not in use has the state None."""
    return [
        Generator("random.python", random.getstate, random.setstate),
        Generator("random.numpy", _get_numpy_state, _put_numpy_state),
        Generator("random.torch", torch.get_rng_state, torch.set_rng_state),
        Generator("random.cuda", _get_cuda_state, _put_cuda_state),
    ]


def _get_numpy_state() -> Any:
    module = sys.modules.get("numpy.random")
    return module and _without_arrays(module.get_state(legacy=False))


def _put_numpy_state(state: Any) -> None:
    import numpy.random

    numpy.random.set_state(state)


def _without_arrays(state: Any) -> Any:
    """Before torch 2.6, a load from disk accepts no array."""
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


def _get_cuda_state() -> torch.Tensor | None:
    is_used = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return torch.cuda.get_rng_state(present_gpu()) if is_used else None


def _put_cuda_state(state: torch.Tensor) -> None:
    if torch.cuda.is_available():
        torch.cuda.set_rng_state(state, present_gpu())


def adapt(name: str, given: Any) -> Iterator[Adapter]:
    """A list or dict of objects gives an adapter for each. Raises TypeError for a mere value."""
    if adapter := _adapt_one(name, given):
        yield adapter
    elif isinstance(given, dict | list | tuple):
        items = list(given.items() if isinstance(given, dict) else enumerate(given))
        if isinstance(given, tuple) or _holds_objects(given):
            for key, item in items:
                yield from adapt(f"{name}.{key}", item)
        else:
            yield Adapter(name, lambda: _as_plain(given), functools.partial(_refill, given))
    else:
        raise TypeError(
            f"snapshot.State cannot restore {name}, of type {type(given).__name__}, in place; "
            "keep such values in a dict of their own, or give it state_dict() and load_state_dict()"
        )


def _has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _holds_objects(value: object) -> bool:
    """Whether it is, or holds at any depth, something that a copy could not stand in for."""
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_objects, value.values() if isinstance(value, dict) else value))
    is_generator = isinstance(value, torch.Generator | random.Random)
    return is_generator or hasattr(value, "bit_generator") or _has_state(value)


def _as_plain(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _refill(container: Any, saved: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(saved)


def _adapt_one(name: str, given: Any) -> Adapter | None:
    if isinstance(given, Adapter):
        return given
    if isinstance(given, nn.Module):
        return Module(name, given)
    if isinstance(given, torch.optim.Optimizer) and _has_usual_state(given):
        return Optimizer(name, given)
    if _has_state(given):
        if hasattr(given, "next_iter_state") and hasattr(given, "_get_iterator"):
            return Loader(name, given)
        return Adapter(name, given.state_dict, given.load_state_dict)
    if isinstance(given, torch.Tensor):
        return Adapter(name, lambda: given, lambda saved: given.detach().copy_(saved))
    if isinstance(given, torch.Generator):
        return Generator(name, given.get_state, given.set_state)
    if isinstance(given, random.Random):
        return Generator(name, given.getstate, given.setstate)
    if bits := getattr(given, "bit_generator", None):  # numpy's Generator
        put = functools.partial(setattr, bits, "state")
        return Generator(name, lambda: _without_arrays(bits.state), put)
    return None


def _has_usual_state(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it is laid out as in torch.optim.Optimizer."""
    home = type(optimizer).state_dict.__module__
    return _is_zero(optimizer) or home in ("torch.optim.optimizer", "accelerate.optimizer")


def _is_zero(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer).__name__ == "ZeroRedundancyOptimizer"
