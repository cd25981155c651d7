"""How a method describes itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from flcore.api.client import Client
from flcore.api.party import Part
from flcore.api.server import Server
from flcore.data.spec import DataSpec
from flcore.models import Architecture, Model
from flcore.names import Registry
from flcore.options import Options


@dataclass(frozen=True, eq=False)
class Method:
    name: str
    server: type[Server]
    client: type[Client]
    options: type[Options] = Options

    personal: bool = False
    """Score each client's `predictor`. Otherwise the server's `global_weights` are the result."""
    shared: Part | None = None
    """The part of the network that `Party.shared` picks; all of it by default."""
    network: Callable[[Model, DataSpec, Any], Model] | None = None
    """Wraps the chosen model in one with the method's extra modules, given the spec and the options."""
    needs_head: bool = False
    """It uses features or a head, so a model that cannot be split is refused."""
    sgd_only: bool = False
    """Its maths assumes plain SGD, so another `--optimizer` is refused."""
    scheduled: bool = False
    """Its rounds depend on `-gr`, so a shorter run is not the start of a longer one."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Its own defaults for the flags of every run, by long name."""
    model: Callable[[Any], Architecture] | None = None
    """The model that it makes from its options, in place of `-m`."""
    variant: Callable[[Any], Mapping[str, Any]] | None = None
    """The fields above that its options change, such as `personal`."""

    paper: str = ""
    sends: str = ""
    """What travels between server and clients, for the docs."""
    departures: tuple[str, ...] = ()
    """Where it differs from its paper."""
    unlike_pfllib: tuple[str, ...] = ()

    def under(self, options: Options) -> "Method":
        return replace(self, **self.variant(options)) if self.variant else self


METHODS: Registry[Method] = Registry("algorithm")


def register(method: Method) -> Method:
    return METHODS.add(method.name, method)
