"""Unpickles a skeleton from disk as torch.load(weights_only=True) does, and numpy's values too."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any

import torch
from torch._weights_only_unpickler import Unpickler

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def unpickle_safely(skeleton: bytes, tensor_of: Callable[[int], torch.Tensor]) -> Any:
    """Raises pickle.UnpicklingError for a value that could run code."""
    unpickler: Any = Unpickler(io.BytesIO(skeleton), encoding="utf-8")
    unpickler.persistent_load = tensor_of
    if torch.torch_version.TorchVersion(torch.__version__) < "2.6":
        return unpickler.load()
    # Empty bytes are pickled as a call of their class.
    harmless = [bytes, *(_of_numpy() if b"cnumpy" in skeleton else ())]
    # The script's own are left out below, as the context would remove them when it ends.
    allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([each for each in harmless if each not in allowed]):
        return unpickler.load()


def _of_numpy() -> list[Any]:
    """Arrays, scalars and random generators. An array's items are unpickled by the same rules."""
    import numpy
    from numpy.random import _pickle, bit_generator

    def empty_array(*_: object) -> object:
        return numpy.empty(0)

    scalar = numpy.float64().__reduce__()[0]
    found: list[Any] = [numpy.dtype, *{type(numpy.dtype(code)) for code in "?bhilqBHILQefdFDSU"}]
    for home in ("numpy.core.multiarray", "numpy._core.multiarray"):
        found += [(empty_array, f"{home}._reconstruct"), (scalar, f"{home}.scalar")]
    # The file may fill an array but not call the class, which could lay one over raw pointers.
    # No pickle can spell a name with a line end.
    found += [(empty_array, "numpy.ndarray"), (numpy.ndarray, "numpy.ndarray\n")]
    classes = (*_BIT_GENERATORS, "Generator", "RandomState", "SeedSequence")
    found += [getattr(numpy.random, name) for name in classes if hasattr(numpy.random, name)]
    for module, ending in ((_pickle, "_ctor"), (bit_generator, "unpickle_SeedSequence")):
        found += [value for name, value in vars(module).items() if name.endswith(ending)]
    return found
