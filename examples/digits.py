"""Train on scikit-learn's handwritten digits, once on kernels and once with the same formulas in eager."""

import copy
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import layerswap as ls
from layerswap.builtin import l1_norm, peephole

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class RowReader(nn.Module):
    """Reads an image one row at a time."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 64, batch_first=True)
        self.head = nn.Linear(64, 10)

    def forward(self, images):
        return self.head(self.lstm(images[:, 0])[0][:, -1])


def small_cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 32, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 16, 10)),
    )


def train(model, formula, backend, epochs):
    """The mean loss of each epoch, the accuracy on held-out images, and the seconds that training took."""
    digits, order = load_digits(), torch.Generator().manual_seed(0)
    images = torch.tensor(digits.images / 16, dtype=torch.float32, device=DEVICE)[:, None]
    labels = torch.tensor(digits.target, device=DEVICE)
    seen, held_out = torch.randperm(len(images), generator=order).split(1500)
    model = ls.swap_layers(copy.deepcopy(model).to(DEVICE), formula, backend=backend)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    model(images[:2]).sum().backward()  # compiles, so that only training is timed

    losses, start = [], time.perf_counter()
    for _ in range(epochs):
        total = 0
        for batch in seen[torch.randperm(len(seen), generator=order)].split(50):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images[batch]), labels[batch])
            loss.backward()
            optimizer.step()
            total += loss.detach() * len(batch)
        losses.append(float(total) / len(seen))
    seconds = time.perf_counter() - start
    with torch.no_grad():
        accuracy = (model.eval()(images[held_out]).argmax(1) == labels[held_out]).float().mean().item()
    return losses, accuracy, seconds


def main():
    torch.manual_seed(0)
    for title, model, formula in (("LSTM", RowReader(), peephole), ("CNN", small_cnn(), l1_norm)):
        print(f"\n{title} with {formula.name}, loss by epoch")
        for name, backend in (("kernels", "auto"), ("eager", "eager")):
            losses, accuracy, seconds = train(model, formula, backend, epochs=8)
            print(f"{name:8}", *(f"{loss:.3f}" for loss in losses), f" {accuracy:.1%} right, {seconds:.2f} s")


if __name__ == "__main__":
    main()
