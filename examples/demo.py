"""Swap a MobileNetV2 and an LSTM model, train each for a few steps, and time them beside the stock models."""

import copy
from collections import Counter

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import mobilenet_v2

import layerswap as ls
from layerswap.backends.timing import in_turns

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Tagger(nn.Module):
    def __init__(self, words=100, width=64, tags=10):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, tags)

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0]).transpose(1, 2)


def trainer(model, x, target):
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)

    def step():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def show(title, stock, rules, x, target, seconds=3.0):
    print(f"\n{title}, on {DEVICE}\n")
    stock, x, target = stock.to(DEVICE), x.to(DEVICE), target.to(DEVICE)
    model = ls.swap_layers(copy.deepcopy(stock), rules)
    step = trainer(model, x, target)
    print("loss:", *(f"{step().item():.3f}" for _ in range(6)), "\n")

    report = ls.report(model)
    lines = str(report).splitlines()
    print(*(lines if len(lines) < 14 else [*lines[:8], "..."]), sep="\n")
    for (formula, backend), count in Counter((row.formula, row.backend) for row in report).items():
        print(f"{count} × {formula} on {backend}")

    times = in_turns({"stock": trainer(stock, x, target), "swapped": step}, seconds=seconds, device=DEVICE)
    ratio = times["swapped"] / times["stock"]
    print(
        f"\na step: stock {times['stock'] * 1e3:.1f} ms, "
        f"swapped {times['swapped'] * 1e3:.1f} ms ({ratio:.2f}×)"
    )


def main():
    torch.manual_seed(0)
    images, classes = torch.randn(8, 3, 224, 224), torch.randint(10, (8,))
    show(
        "MobileNetV2 with l1_norm and funnel",
        mobilenet_v2(num_classes=10),
        ["l1_norm", "funnel"],
        images,
        classes,
    )
    tokens = torch.randint(100, (8, 200))
    rules = [{"use": "choice_lstm", "with": {"straight_through": True}}]
    show("A tagger with choice_lstm", Tagger(), rules, tokens, tokens % 10)


if __name__ == "__main__":
    main()
