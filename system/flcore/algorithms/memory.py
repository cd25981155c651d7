"""Refusing up front a run whose server could not hold what its method keeps for every client or pair."""

from flcore.api import Server, UsageError
from flcore.machine import available_memory


def require_memory(
    server: Server, copies: float = 0, numbers: int = 0, remedy: str = "use fewer clients"
) -> None:
    """For `Server.check`: it will hold so many copies of the model, and so many other numbers."""
    model = sum(tensor.numel() for tensor in server.parameters(server.initial).values())
    needed = (copies * model + numbers) * server.zeros().element_size() / 2**30
    limit = server.cfg.memory_limit or available_memory() / 2**30
    if needed > limit:
        raise UsageError(
            f"{server.cfg.algorithm} would hold {needed:.3g} GiB on the server for {server.num_clients:,} "
            f"clients, and {limit:.3g} GiB are to spare. Choose a smaller model, {remedy}, or raise "
            "--memory-limit."
        )


def likely_participants(server: Server) -> int:
    """The most clients that can have trained by the end of the run."""
    cfg = server.cfg
    share = 1 if cfg.random_join_ratio else cfg.join_ratio * (1 + cfg.over_selection)
    return min(server.num_clients, max(1, round(share * server.num_clients)) * cfg.global_rounds)
