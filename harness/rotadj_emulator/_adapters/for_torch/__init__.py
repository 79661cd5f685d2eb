"""The adapter for torch, of either build: a CUDA backend for its dispatcher.

A tensor on the virtual GPU is a plain CUDA tensor, to Python and to C++. `backend` gives torch its
devices and streams, `allocator` its memory, and `operators` the kernels of its own operators.
"""

import os
from importlib import import_module

import torch
from torch._C._dynamo import eval_frame

from rotadj_emulator._adapters.for_torch import (
    allocator,
    backend,
    cuda,
    differences,
    inductor,
    loading,
    operators,
    storages,
)
from rotadj_emulator._device import locking, threads
from rotadj_emulator._patching import when_imported


def adapt() -> None:
    backend.load()
    allocator.follow_frees()
    operators.register()
    differences.choose_plain_attention()
    storages.adapt_methods()
    cuda.provide()
    # On autograd's own threads, a backward pass could not be interrupted, and would have no line.
    threads.on_every_thread(lambda: torch.autograd.set_multithreading_enabled(False))
    # At exit torch would wait ten seconds for those threads, which a fork does not have.
    os.register_at_fork(after_in_child=lambda: os.putenv("TORCH_AUTOGRAD_SHUTDOWN_WAIT_LIMIT", "0"))
    skip = eval_frame._FrameAction.SKIP
    for code in locking.entrances():  # Dynamo would take the virtual GPU for the user's code.
        eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, skip))
    inductor.adapt()
    loading.adapt()
    extensions = f"{__name__}.extensions"
    when_imported("torch.utils.cpp_extension", lambda _: import_module(extensions).adapt())


def probe() -> object:
    """Compute on the device, which gives [1, 2] if the adapter fits this version."""
    x = torch.tensor([0.5, 1.0], device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        return (x + x).is_cuda and (x * 2).tolist()
