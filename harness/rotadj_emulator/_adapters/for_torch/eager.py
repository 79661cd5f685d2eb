"""`torch.compile`, which runs a function as it is when its tensors are on a device."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

from rotadj_emulator._adapters.for_torch import cuda
from rotadj_emulator._adapters.for_torch.placement import device_of


def _devices(values: object) -> set[int | None]:
    leaves = torch.utils._pytree.tree_leaves(values)
    modules = [each for each in leaves if isinstance(each, torch.nn.Module)]
    leaves += [each for module in modules for each in (*module.parameters(), *module.buffers())]
    return {device_of(each) for each in leaves if isinstance(each, torch.Tensor)}


def _choosing(
    function: Callable[..., object], compiled: Callable[..., object]
) -> Callable[..., object]:
    """A function that calls `compiled` if its tensors are all on the host, and else `function`."""
    owner = getattr(function, "__self__", function)

    @wraps(compiled)
    def call(*args: object, **kwargs: object) -> object:
        # With no tensor to go by, the function may make its own on a device.
        if (devices := _devices((owner, args, kwargs))) == {None}:
            return compiled(*args, **kwargs)
        cuda.submit(max(devices - {None}, default=cuda.index_of()), "compile, run eagerly")  # type: ignore[type-var,arg-type]
        return function(*args, **kwargs)

    return call


def replace_compile() -> None:
    plain = torch.compile

    @wraps(plain)
    def compile(
        model: Callable[..., object] | None = None, **options: Any
    ) -> Callable[..., object]:
        if model is None:
            return partial(compile, **options)
        compiled = plain(model, **options)
        if isinstance(compiled, torch.nn.Module) and compiled is not model:
            compiled.forward = _choosing(model, compiled.forward)
            return compiled
        return (
            compiled if compiled is model or isinstance(model, type) else _choosing(model, compiled)
        )

    torch.compile = compile
