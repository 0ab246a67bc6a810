"""What frameworks on top of PyTorch ask about the allocator, and what they change."""

import ctypes
import functools
import itertools
import os
import sys
import traceback
from types import FrameType
from typing import Any

from cudapool import _library

_SETTINGS_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_QUESTIONS = ("expandable_segments", "expandable_segments:true")
# These ask about what works here anyway: a MemPool's or a graph's memory, or sending a tensor.
_NEED_NO_TELLING = (
    "sglang.srt.weight_cache.",
    "torch_memory_saver.",
    "vllm.device_allocator.cumem",
    "vllm.distributed.device_communicators.",
    "megatron.core.distributed.",
)


def install(compiled: ctypes.CDLL) -> None:
    keep_nccl_from_registering_graphs()
    _answer_for_the_environment()
    _follow_settings(compiled)
    _tell_nccl_of_pages(compiled)
    _watch_for_ranks(compiled)


def keep_nccl_from_registering_graphs() -> None:
    """NCCL's registration of a captured buffer faults if that spans pages, and hangs after a region has slept."""
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")


def _answer_for_the_environment() -> None:
    """Frameworks look for expandable_segments:True in the environment, to refuse or to adapt. They are shown it there.

    The variable itself is left alone: a script may yet set it, and a child process may have no pages.
    """
    environment: Any = type(os.environ)
    get = environment.get

    def get_with_pages(self: Any, key: Any, default: Any = None) -> Any:
        is_setting = self is os.environ and key in _SETTINGS_VARIABLES
        if not (is_setting and _is_asked_about_tensors(sys._getframe(1)) and _has_pages()):
            return get(self, key, default)
        # Those who read both take the first that has a value, which must not hide the user's.
        given = next(filter(None, (get(self, name) for name in (key, *_SETTINGS_VARIABLES))), "")
        return given if "expandable_segments" in given else f"expandable_segments:True,{given}".rstrip(", ")

    environment.get = get_with_pages


def _is_asked_about_tensors(reader: FrameType) -> bool:
    """Only code that spells out the question gets an answer. Other code saves, copies or sets the variable."""
    frames = (frame for frame, _ in traceback.walk_stack(reader) if frame.f_globals is not vars(os))
    # The reader may be a generator or a helper, so its caller counts too.
    nearest = list(itertools.islice(frames, 2))
    if any(str(frame.f_globals.get("__name__")).startswith(_NEED_NO_TELLING) for frame in nearest):
        return False
    return any(isinstance(it, str) and it.lower() in _QUESTIONS for frame in nearest for it in frame.f_code.co_consts)


def _has_pages() -> bool:
    settings = _library.Settings()
    status = _library.load().cudapool_internal_get_settings(settings, _library.text_sink({}), None)
    return status == 0 and bool(settings.expandable_segments)


def _follow_settings(compiled: ctypes.CDLL) -> None:
    """PyTorch hands the settings that are changed while running to no allocator."""
    import torch

    def follow(name: str) -> None:
        set_in_pytorch = getattr(torch._C, name)

        def set_in_both(env: str) -> None:
            try:
                # First, so that a bad string fails as it does without cudapool.
                set_in_pytorch(env)
                _library.check(_library.load().cudapool_internal_apply_settings(env.encode()))
            finally:
                compiled.cudapool_torch_settings_changed()

        setattr(torch._C, name, set_in_both)

    for name in ("_accelerator_setAllocatorSettings", "_cuda_cudaCachingAllocator_set_allocator_settings"):
        if hasattr(torch._C, name):
            follow(name)


def _tell_nccl_of_pages(compiled: ctypes.CDLL) -> None:
    """The first ProcessGroupNCCL decides for good whether to register ordinary memory, and before CUDA has started.

    Telling PyTorch now would make it read its settings before the script has set them.
    """
    import torch

    group: Any = getattr(torch.distributed, "ProcessGroupNCCL", None)
    if group is None:
        return
    construct = group.__init__

    @functools.wraps(construct)
    def tell_and_construct(*arguments: object, **options: object) -> None:
        compiled.cudapool_torch_settings_changed()
        construct(*arguments, **options)

    group.__init__ = tell_and_construct


def _watch_for_ranks(compiled: ctypes.CDLL) -> None:
    """A process with other ranks may export a graph's memory, which then has to lie in plain segments."""
    import torch

    if os.environ.get("WORLD_SIZE", "1") != "1":
        compiled.cudapool_torch_note_other_ranks()
    if not torch.distributed.is_available():
        return
    if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        compiled.cudapool_torch_note_other_ranks()
    group: Any = torch.distributed.ProcessGroup
    construct = group.__init__

    @functools.wraps(construct)
    def construct_and_tell(self: Any, *arguments: object, **options: object) -> None:
        construct(self, *arguments, **options)
        if group.size(self) > 1:
            compiled.cudapool_torch_note_other_ranks()

    group.__init__ = construct_and_tell
