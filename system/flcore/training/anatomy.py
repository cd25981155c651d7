"""A module's parts, listed once. On a GPU, walking a module takes longer than a small client's training."""

from argparse import Namespace
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

_HOOKS = {"_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"}
_UNWATCHED = vars(nn.Module()).keys() - _HOOKS


class Anatomy:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.parts = list(module.modules())
        self.parameters: dict[str, Tensor] = dict(module.named_parameters())
        self.has_batch_norm = any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in self.parts)
        self._tensors = [*self.parameters.values(), *module.buffers()]
        self._overrides_train = any(type(part).train is not nn.Module.train for part in self.parts)
        # Live views: they show whatever the dictionaries hold when they are read.
        self._members = [d.values() for p in self.parts for d in (p._modules, p._parameters, p._buffers)]
        self._attributes = [
            view
            for part in self.parts
            for view in _contents(vars(part), {id(vars(part).get(name)) for name in _UNWATCHED})
        ]
        self._member_ids = _ids(self._members)

    def is_current(self) -> bool:
        """False once a submodule, parameter or buffer has been swapped."""
        return _ids(self._members) == self._member_ids

    def attributes(self) -> list[Any]:
        """Hold on to these for as long as a `fingerprint` is kept, or their ids could be reused."""
        found = list(chain.from_iterable(self._attributes))
        for parameter in self.parameters.values():
            found.append(parameter.grad)
            found += (parameter._backward_hooks or {}).values()
        return found

    def fingerprint(self) -> Hashable:
        """Changes with any attribute, hook, `.grad`, mode, frozen parameter or address; not with weights."""
        return _ids([self.attributes()]), *[(t.data_ptr(), t.requires_grad) for t in self._tensors]

    def set_training(self, training: bool) -> None:
        if self._overrides_train:
            self.module.train(training)
        else:
            for part in self.parts:
                vars(part)["training"] = training


def _contents(holder: Any, seen: set[int]) -> Iterator[Iterable[Any]]:
    """Live views of it and of the containers in it, such as a module's hooks or a user's list of features."""
    if isinstance(holder, SimpleNamespace | Namespace):
        holder = vars(holder)
    if isinstance(holder, dict | list | set | deque) and id(holder) not in seen:
        seen.add(id(holder))
        yield (view := holder.values() if isinstance(holder, dict) else holder)
        for entry in view:
            yield from _contents(entry, seen)


def _ids(views: Iterable[Iterable[Any]]) -> tuple[int, ...]:
    return tuple(map(id, chain.from_iterable(views)))
