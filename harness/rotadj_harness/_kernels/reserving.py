"""torch's own operators in a trial launch, where a large result is reserved and not computed."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rotadj_harness._kernels.arrays import MOST_WRITTEN

_OVERWRITING = "fill_", "zero_", "copy_"


class Reserving(TorchDispatchMode):
    """A context in which an operator runs only on small tensors whose values are known.

    Any other gives unwritten tensors of the right shapes.
    """

    def __init__(self) -> None:
        super().__init__()
        self._blank: set[int] = set()
        self.has_guessed = False
        """Whether the host has asked for an unknown value, so that an error may be a result."""

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        # Another namespace holds the user's own operators, which launch kernels.
        if func.namespace != "aten" or func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if name.startswith(("empty", "new_empty")):
            return self._marked(func(*args, **kwargs), is_blank=True)
        given = tensors_in((args, kwargs))
        read = [] if name.endswith("_like") or name.startswith("new_") else given
        is_blank = any(_address(each) in self._blank for each in read[name in _OVERWRITING :])
        is_known = all(map(_is_small, read)) and not is_blank
        twins = {id(each): _reserved(each, "meta") for each in given}
        try:
            shaped = tree_map_only(torch.Tensor, lambda each: twins[id(each)], (args, kwargs))
            on_meta = dict.fromkeys(kwargs.keys() & {"device"}, "meta")
            shapes = func(*shaped[0], **shaped[1] | on_meta)
        except Exception:  # The result's shape, or the result itself, needs the values.
            if is_known:
                return self._marked(func(*args, **kwargs), is_blank=False)
            self.has_guessed = True
            if name == "_local_scalar_dense" and given[0].is_floating_point():
                return 1.0
            raise
        if is_known and all(map(_is_small, tensors_in(shapes))):
            return self._marked(func(*args, **kwargs), is_blank=False)
        devices = [each.device for each in given if each.is_cuda] or ["cpu"]
        device = kwargs.get("device") or devices[0]
        self.has_guessed |= torch.device(device).type == "cpu" and devices != ["cpu"]
        written = {id(twins[id(each)]): each for each in given}

        def result(shape: torch.Tensor) -> torch.Tensor:
            return written[id(shape)] if id(shape) in written else _reserved(shape, device)

        return self._marked(tree_map_only(torch.Tensor, result, shapes), is_blank=True)

    def _marked(self, results: object, is_blank: bool) -> object:
        for each in tensors_in(results):
            if is_blank:
                self._blank.add(_address(each))
            elif each.nbytes >= each.untyped_storage().nbytes():  # It is no mere part.
                self._blank.discard(_address(each))
        return results


def tensors_in(tree: object) -> list[torch.Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _is_small(tensor: torch.Tensor) -> bool:
    return tensor.numel() <= MOST_WRITTEN


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _reserved(like: torch.Tensor, device: Any) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
