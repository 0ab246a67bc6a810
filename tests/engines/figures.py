"""How a job tells cases.py what it has seen."""

import ctypes
import json
from pathlib import Path

MODEL = str(Path(__file__).with_name("llama"))
MIB = 2**20


def tell(name: str, value: object) -> None:
    print(f"\n## {json.dumps([name, value])}", flush=True)


def held_bytes() -> int:
    """What this process has taken from its device, by the stand-in's count."""

    class Counters(ctypes.Structure):
        _fields_ = [("held", ctypes.c_uint64), ("rest", ctypes.c_uint64 * 6)]

    counters = ctypes.CDLL("libcuda.so.1").standin_counters
    counters.restype = Counters
    return int(counters().held)
