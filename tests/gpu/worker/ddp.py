"""One rank of a PyTorch DDP job. Its arguments and commands work as main.cu's do."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

WIDTH = 2048
LAYERS = 4  # 64 MiB of gradients a step
BATCH = 64
LEARNING_RATE = 10.0


def new_model() -> nn.Module:
    torch.manual_seed(0)
    layers = [
        nn.Sequential(nn.Linear(WIDTH, WIDTH, device="cuda"), nn.Tanh())
        for _ in range(LAYERS)
    ]
    return nn.Sequential(*layers)


def train(model: nn.Module, batch: torch.Tensor, steps: int) -> list[float]:
    """Fits `model` to the batch by plain gradient descent, and returns each step's loss."""
    inputs, targets = batch.unbind(1)
    losses = []
    for _ in range(steps):
        model.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= LEARNING_RATE * parameter.grad
        losses.append(loss.detach())
    return [float(loss) for loss in losses]


class Trainer:
    def __init__(self, rank: int, ranks: int, rendezvous: Path) -> None:
        store = f"file://{rendezvous}"
        dist.init_process_group("nccl", init_method=store, rank=rank, world_size=ranks)
        self.model = DistributedDataParallel(new_model())
        self.everyones = torch.randn(ranks * BATCH, 2, WIDTH, device="cuda")
        self.mine = self.everyones.chunk(ranks)[rank]

    def check(self, steps: int) -> dict[str, float]:
        """Compares DDP with one process that trains on every rank's data."""
        reference = new_model()
        before = parameters_to_vector(reference.parameters()).detach()
        train(reference, self.everyones, steps)
        losses = train(self.model, self.mine, steps)
        expected = parameters_to_vector(reference.parameters()).detach()
        actual = parameters_to_vector(self.model.parameters()).detach()
        return {
            "deviation": float((actual - expected).norm() / (expected - before).norm()),
            "first_loss": losses[0],
            "last_loss": losses[-1],
        }

    def time(self, steps: int) -> dict[str, float]:
        train(self.model, self.mine, 1)
        began = time.perf_counter()
        train(self.model, self.mine, steps)
        return {"seconds": (time.perf_counter() - began) / steps}


def main() -> None:
    trainer = Trainer(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
    commands = {"check": trainer.check, "time": trainer.time}
    for line in sys.stdin:
        name, steps = line.split()
        reply = json.dumps(commands[name](int(steps)))
        os.write(sys.stdin.fileno(), f"{reply}\n".encode())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
