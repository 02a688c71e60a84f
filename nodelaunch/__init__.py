"""A process launcher for distributed PyTorch training.

The names in `__all__` are the whole public API. Every submodule is private.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
