"""Swap a MobileNetV2 and an LSTM model, train each for a few steps, and time them beside the stock models."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import mobilenet_v2

import layerswap as ls

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Tagger(nn.Module):
    def __init__(self, words=100, width=64, tags=10):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, tags)

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0]).transpose(1, 2)


def train(model, batch, steps, lr):
    """The losses of `steps` steps, each on the inputs and targets that `batch()` gives."""
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=lr, fused=True), []
    for _ in range(steps):
        x, target = (tensor.to(DEVICE) for tensor in batch())
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), target)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def show(title, stock, rules, batch, steps, lr, seconds=1.5):
    print(f"\n{title}, on {DEVICE}\n")
    model = ls.swap_layers(copy.deepcopy(stock.to(DEVICE)), rules)
    losses = train(model, batch, steps, lr)
    shown = [losses[(steps - 1) * at // 5] for at in range(6)]
    print(f"loss over {steps} steps:", *(f"{loss:.3f}" for loss in shown), end="\n\n")
    print(ls.report(model), end="\n\n")
    print(ls.bench(stock, rules, batch()[0].to(DEVICE), eager=False, seconds=seconds))
    return losses


def sentences(length=200):
    """Each word's tag is the last digit of the word before it, so only a model with a memory can learn it."""
    tokens = torch.randint(100, (8, length + 1))
    return tokens[:, 1:], tokens[:, :-1] % 10


def main():
    torch.manual_seed(0)
    images, classes = torch.randn(8, 3, 224, 224), torch.randint(10, (8,))
    net = mobilenet_v2(num_classes=10)
    show(
        "MobileNetV2 with fast: the stock maths, folded",
        net,
        "fast",
        lambda: (images, classes),
        steps=6,
        lr=3e-3,
    )
    rules = [{"use": use, "fold": True} for use in ("l1_norm", "funnel")]
    show("MobileNetV2 with l1_norm and funnel", net, rules, lambda: (images, classes), steps=6, lr=3e-3)
    rules = [{"use": "choice_lstm", "with": {"straight_through": True}}]
    show("A tagger with choice_lstm", Tagger(), rules, sentences, steps=60, lr=1e-2)


if __name__ == "__main__":
    main()
