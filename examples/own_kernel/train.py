"""Put a hand-written layer into a model by rule, train it, and export it to ONNX.

python examples/own_kernel/train.py [FILE.onnx]
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import layerswap as ls

RULES = Path(__file__).with_name("rules.yaml")


def stock_model():
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.Conv2d(8, 8, 3, stride=2, padding=1, groups=8, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 2),
    )


def stripes(count, device):
    """Noisy images, and whether the stripes in each are upright."""
    labels = torch.arange(count) % 2
    rows = (torch.arange(8) % 2.0).expand(8, 8)
    images = torch.stack([rows.t(), rows])[labels, None] + 0.3 * torch.randn(count, 1, 8, 8)
    return images.to(device), labels.to(device)


def train(model, images, labels, steps):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(path, device, steps=20):
    torch.manual_seed(0)
    model, (images, labels) = stock_model().to(device), stripes(16, device)
    print(ls.plan(model, RULES), end="\n\n")
    ls.swap_layers(model, RULES)

    losses = train(model, images, labels, steps)
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.", ls.report(model), sep="\n\n")
    print(ls.verify(model, images), end="\n\n")  # "from stock" is now how far the gain has taken it

    print(ls.export_onnx(model.eval(), images, path))
    return model


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "snake.onnx", "cuda" if torch.cuda.is_available() else "cpu")
