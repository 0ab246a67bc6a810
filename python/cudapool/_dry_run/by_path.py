"""Gives the stand-in's functions to code that opens the CUDA runtime or NCCL with ctypes, as vLLM and SGLang do.

A look-up on a library's own handle passes over what is preloaded.
"""

import contextlib
import ctypes
import os
from typing import Any


def install() -> None:
    look_up = ctypes.CDLL.__getitem__

    def prefer_the_standins(library: ctypes.CDLL, name: str) -> Any:
        if os.path.basename(library._name or "").startswith(("libcudart", "libnccl.")):
            with contextlib.suppress(AttributeError):
                return look_up(ctypes.CDLL("libcuda.so.1"), name)
        return look_up(library, name)

    ctypes.CDLL.__getitem__ = prefer_the_standins  # type: ignore[method-assign]
