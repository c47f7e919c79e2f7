"""The same networks in eager PyTorch, fed from memory."""

import json
import sys
import time
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from benchmarks.works import PARTS, WORKS


def _make_conv_block(inputs: int, outputs: int, size: int) -> list[Any]:
    convolution = nn.Conv2d(inputs, outputs, size, padding="same", bias=False)
    return [convolution, nn.BatchNorm2d(outputs, momentum=0.05, affine=size > 1)]


class DualNet(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(*_make_conv_block(17, 32, 3), nn.ReLU())
        self.blocks = nn.ModuleList(
            nn.Sequential(*_make_conv_block(32, 32, 3), nn.ReLU(), *_make_conv_block(32, 32, 3))
            for _ in range(9)
        )
        policy, value = (
            [*_make_conv_block(32, each, 1), nn.ReLU(), nn.Flatten()] for each in (2, 1)
        )
        self.policy = nn.Sequential(*policy, nn.Linear(162, 82))
        self.value = nn.Sequential(
            *value, nn.Linear(81, 64), nn.ReLU(), nn.Linear(64, 1), nn.Tanh()
        )

    def forward(self, x: Any) -> Any:
        x = self.stem(x)
        for block in self.blocks:
            x = torch.relu(x + block(x))
        return self.policy(x), self.value(x)[:, 0]


class ByteGru(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.logits = nn.Embedding(256, 64), nn.Linear(128, 256)
        self.gru = nn.GRU(64, 128, 2, batch_first=True)

    def forward(self, x: Any) -> Any:
        return self.logits(self.gru(self.embedding(x))[0])


def network(name: str) -> Any:
    if name == "mlp":
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    if name == "convnet":
        return nn.Sequential(
            *(nn.Conv2d(1, 32, 3, padding="same"), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(32, 64, 3, padding="same"), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
            *(
                nn.Dropout(0.25),
                nn.Linear(3136, 128),
                nn.ReLU(),
                nn.Dropout(0.25),
                nn.Linear(128, 10),
            ),
        )
    return DualNet() if name == "dual_net" else ByteGru()


def loss_of(model: Any, inputs: Any, targets: Any) -> Any:
    outputs = model(inputs.permute(0, 3, 1, 2) if inputs.ndim == 4 else inputs)
    if isinstance(model, DualNet):
        return cross_entropy(outputs[0], targets[:, :-1]) + mse_loss(outputs[1], targets[:, -1])
    return cross_entropy(outputs.flatten(0, -2), targets.flatten().long())


def main() -> None:
    name, file = sys.argv[1:]
    torch.manual_seed(0)
    data = {key: torch.from_numpy(values) for key, values in np.load(file).items()}
    model, steps = network(name).to(memory_format=torch.channels_last), WORKS[name].steps
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for step in range(steps):
        if step == steps // PARTS:
            start = time.time()
        optimizer.zero_grad()
        place = step % len(data["inputs"])
        loss_of(model, data["inputs"][place], data["targets"][place]).backward()
        optimizer.step()
    rate = (steps - steps // PARTS) / (time.time() - start)
    with torch.no_grad():
        loss = loss_of(model.eval(), data["val_inputs"], data["val_targets"])
    print(json.dumps({"figure": rate, "loss": float(loss)}))


if __name__ == "__main__":
    main()
