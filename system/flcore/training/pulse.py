"""How many batches this process has worked through: the sign of life that supervision looks for."""

batches = 0


def beat() -> None:
    global batches
    batches += 1
