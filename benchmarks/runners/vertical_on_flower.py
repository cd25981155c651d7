"""The protocol of `flcore vertical` in Flower's simulation: the same network, rows and optimizer, and one
exchange a round, in which the last round's gradient goes down and the new embeddings come up.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation
from torch import nn

HIDDEN, EMBEDDING = 32, 8
RATE, MOMENTUM, WEIGHT_DECAY = 0.02, 0.9, 0.003


def perceptron(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, outputs))


@torch.no_grad()
def step(model: nn.Module, velocity: dict[str, torch.Tensor]) -> None:
    """Written out, as torch.optim takes seconds to import and its state does not fit an ArrayRecord."""
    for name, parameter in model.named_parameters():
        velocity[name] = MOMENTUM * velocity.get(name, 0) + parameter.grad + WEIGHT_DECAY * parameter
        parameter -= RATE * velocity[name]
        parameter.grad = None


def client_app(folder: Path) -> ClientApp:
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        party, state, velocity = context.node_config["partition-id"], context.state, {}
        x = torch.from_numpy(np.load(folder / f"party-{party}.npy"))
        model = perceptron(x.shape[1], EMBEDDING)
        if "down" in message.content:
            model.load_state_dict(state["weights"].to_torch_state_dict())
            velocity = state["velocity"].to_torch_state_dict()
            (model(x) * torch.from_numpy(message.content["down"]["gradient"].numpy())).sum().backward()
            step(model, velocity)
        state["weights"], state["velocity"] = ArrayRecord(model.state_dict()), ArrayRecord(velocity)
        up = ArrayRecord({"embeddings": Array(model(x).detach())})
        return Message(RecordDict({"up": up, "from": MetricRecord({"party": party})}), reply_to=message)

    return app


def server_app(folder: Path, parties: int) -> ServerApp:
    app = ServerApp()

    @app.main()
    def serve(grid: Grid, context: Context) -> None:
        y = torch.from_numpy(np.load(folder / "labels.npy"))
        top, velocity = perceptron(parties * EMBEDDING, int(y.max()) + 1), {}
        while len(nodes := list(grid.get_node_ids())) < parties:
            time.sleep(0.1)
        contents = {node: RecordDict() for node in nodes}
        print("First training step")
        for number in range(sys.maxsize):
            started = time.perf_counter()
            messages = [Message(content, node, "train") for node, content in contents.items()]
            replies = sorted(grid.send_and_receive(messages), key=lambda each: each.content["from"]["party"])
            embeddings = [
                torch.from_numpy(each.content["up"]["embeddings"].numpy()).requires_grad_()
                for each in replies
            ]
            logits = top(torch.cat(embeddings, dim=1))
            nn.functional.cross_entropy(logits, y).backward()
            step(top, velocity)
            contents = {
                reply.metadata.src_node_id: RecordDict({"down": ArrayRecord({"gradient": Array(own.grad)})})
                for reply, own in zip(replies, embeddings, strict=True)
            }
            # In the form that follow.py reads, though this accuracy is on the training rows.
            print(f"---Round number: {number}---")
            print(f"Averaged Test Accuracy: {(logits.argmax(dim=1) == y).float().mean()}")
            print("-" * 25, "time cost", "-" * 25, time.perf_counter() - started)

    return app


if __name__ == "__main__":
    folder, cores = Path(sys.argv[1]), int(sys.argv[2])
    parties = len(list(folder.glob("party-*.npy")))
    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0.0},
        "init_args": {"address": "local", "num_cpus": cores},
    }
    run_simulation(server_app(folder, parties), client_app(folder), parties, backend_config=backend)
