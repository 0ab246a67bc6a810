"""Compiles the C++ class in `_native` against the installed PyTorch, once for all processes."""

import contextlib
import ctypes
import fcntl
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from cudapool import _library

_DIAGNOSTIC_LINES_MAX = 30


def load_class() -> ctypes.CDLL:
    path = cached_class()
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise RuntimeError(
            f"cudapool cannot load its compiled class ({error}). Delete {path} to have it compiled again. If the "
            "compiler is newer than this Python's libstdc++, as may be under conda, first set CXX to an older one."
        ) from None


def cached_class() -> Path:
    """The compiled class. Of several processes that start at once, one compiles and the others wait."""
    import torch

    sources = sorted(file for file in _library.NATIVE_DIR.iterdir() if file.suffix in (".cpp", ".hpp", ".h"))
    # Not the folders of the headers: an image may be given the class, and no compiler or toolkit.
    build = [torch.__version__, torch.version.git_version, torch.version.cuda, _options(), str(_library.path())]
    identity = [*build, *(file.read_bytes() for file in sources)]
    target = _cache_dir() / f"torch-{torch.__version__}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.so"
    if target.exists():
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(target.with_suffix(".lock"), "w") as lock:
            # Some cluster file systems have no locks. Each process then compiles, and the rename keeps that safe.
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not target.exists():
                print(
                    f"cudapool: compiling its allocator class for torch {torch.__version__}. This happens once, takes "
                    f"about 20 seconds, and is kept in {target.parent}.",
                    file=sys.stderr,
                    flush=True,
                )
                with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
                    _compile(_arguments(), Path(scratch, target.name), torch.__version__).replace(target)
    except OSError as error:
        raise RuntimeError(
            f"cudapool cannot write its compiled class to {target.parent} ({error}). "
            "Set CUDAPOOL_CACHE_DIR to a writable folder."
        ) from None
    return target


def release(version: str) -> tuple[int, ...]:
    """(2, 9) for "2.9.1+cu128"."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def _cache_dir() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("CUDAPOOL_CACHE_DIR") or Path(user_cache, "cudapool")).absolute()


def _compile(arguments: list[str], output: Path, torch_version: str) -> Path:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not compiler or not shutil.which(compiler[0]):
        raise RuntimeError(
            f"cudapool needs a C++ compiler once for each PyTorch installation, and `{shlex.join(compiler)}` was not "
            "found. Install g++ (for example `apt install g++`), or set CXX to a compiler."
        )
    command = [*compiler, *arguments, "-o", str(output)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        diagnostics = "\n".join(result.stderr.splitlines()[:_DIAGNOSTIC_LINES_MAX])
        raise RuntimeError(
            f"cudapool could not compile its allocator class against torch {torch_version}. It needs a supported "
            "PyTorch release, a C++20 compiler, and the CUDA headers (set CUDA_HOME if they were not found).\n"
            f"$ {shlex.join(command)}\n{diagnostics}"
        )
    return output


def _options() -> list[str]:
    import torch

    return [
        *("-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden"),
        "-fno-access-control",  # settings.hpp says why
        f"-DCUDAPOOL_TORCH_MINOR={release(torch.__version__)[1]}",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
    ]


def _arguments() -> list[str]:
    import torch

    torch_dir = Path(torch.__file__).parent
    headers = [torch_dir / "include", *_cuda_header_dirs(str(torch.version.cuda).partition(".")[0])]
    return [
        *_options(),
        *(f"-isystem{folder}" for folder in headers),
        str(_library.NATIVE_DIR / "allocator.cpp"),
        # By its full path, so that this and ctypes load the same copy. PyTorch's libraries are loaded already.
        str(_library.path()),
        *(f"-L{torch_dir / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cuda"),
    ]


def _cuda_header_dirs(cuda_major: str) -> list[Path]:
    """Best first. NVIDIA's runtime wheel lacks the `crt` headers, which triton, a dependency of torch, has."""
    wheels = [root / name for root in _package_dirs("nvidia") for name in (f"cu{cuda_major}", "cuda_runtime")]
    chosen = [Path(home) for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    conda = sorted(Path(sys.prefix).glob("targets/*-linux"))
    triton = [root / "backends" / "nvidia" for root in _package_dirs("triton")]
    roots = [*wheels, *chosen, *conda, Path("/usr/local/cuda"), *triton]
    return [root / "include" for root in roots if (root / "include").is_dir()]


def _package_dirs(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []
