"""Running a task's models in another way than they were built.

A wider dtype gives a reference, and a run with no values gives the cost. The same new weights in
both models keep an answer from ignoring any.
"""

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from rotadj_harness._kernels.reserving import tensors_in

MOST_CALLS = 2000

_NARROW = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32}
_CASTS = {getattr(torch.Tensor, name): dtype for name, dtype in _NARROW.items()}


class Widening(TorchFunctionMode):
    """A context in which code that names a narrower float dtype, or none, gets this one instead."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self.named: set[torch.dtype] = set()
        """The dtypes that have been replaced."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CASTS:
            return args[0].to(self._wide(_CASTS[func]))
        wide = self._wide if func is not torch.Tensor.view else lambda each: each  # It reads bits.
        result = func(*map(wide, args), **{k: wide(each) for k, each in (kwargs or {}).items()})
        # torch's default dtype is left alone, since all threads share it.
        is_single = isinstance(result, torch.Tensor) and result.dtype == torch.float32
        return result.to(self._dtype) if is_single and not tensors_in((args, kwargs)) else result

    def _wide(self, value: Any) -> Any:
        if not (isinstance(value, torch.dtype) and value in _CASTS.values()):
            return value
        self.named.add(value)
        return self._dtype


def widened(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Convert a model's float tensors, with those that it has not registered."""
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                setattr(module, name, value.to(dtype))
    return model.to(dtype)


class TooLong(Exception):
    """A model makes so many calls that even a run with no values is slow, as a long RNN's is."""


class Costing(TorchDispatchMode):
    """A context that adds up the arithmetic of products, and notes what else a model does."""

    def __init__(self) -> None:
        super().__init__()
        self.operations = self.largest = self._calls = 0
        self.has_dropout = self.is_cut_short = False

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._calls += 1
        if self._calls > MOST_CALLS:
            self.is_cut_short = True
            raise TooLong
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        self.has_dropout |= name in ("bernoulli_", "bernoulli", "native_dropout")
        if count := flop_registry.get(func.overloadpacket):
            self.operations += count(*args, **kwargs or {}, out_val=result)
        self.largest = max([self.largest, *(each.numel() for each in tensors_in(result))])
        return result


def redraw(model: nn.Module, original: nn.Module) -> None:
    """Give new random values to a model's weights that start as one number, such as ones or zeros.

    `original` is the task's own model as it was built, and decides the new values. An answer may
    give a tensor another name, so a tensor is also recognised by its values. The other weights
    differ already, and an answer may have rearranged them, so they are left.
    """
    own, random = _tensors(model), torch.Generator().manual_seed(1)
    with torch.no_grad():
        changes = {}
        for name, old in _tensors(original).items():
            if old.numel() and bool((old == (first := old.flatten()[0])).all()):
                noise = torch.rand(old.shape, generator=random) - 0.5
                changes[name] = old.clone(), (old * (1 + noise) if first else noise).to(old.dtype)
        # Equal names go first, so that no other tensor takes their place.
        for name, (old, new) in sorted(changes.items(), key=lambda item: item[0] not in own):
            for other in filter(own.__contains__, (name, *own)):
                if torch.equal(own[other].flatten().double(), old.flatten().double()):
                    tensor = own.pop(other)
                    tensor.copy_(new.reshape(tensor.shape))
                    break


def unmatched(original: nn.Module, model: nn.Module) -> list[str]:
    """The names of the original's weights whose values the model mostly lacks, in any order."""
    own = [each.detach().flatten() for each in _tensors(model).values()]

    def is_there(tensor: torch.Tensor) -> bool:
        values = tensor.detach().flatten()[:1024]
        found = (torch.isin(values.to(each.dtype).double(), each.double()) for each in own)
        return any(2 * each.sum() >= len(values) for each in found)

    return [name for name, each in _tensors(original).items() if not is_there(each)]


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    every = dict(model.named_parameters()) | dict(model.named_buffers())
    return {name: each for name, each in every.items() if each.is_floating_point()}
