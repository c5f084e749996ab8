"""A published cell, ported by changing one line: LEM (Long Expressive Memory), as torchrecurrent has it.

It learns scikit-learn's handwritten digits from one pixel at a time, once in a Python loop and once through
`ls.unroll`, from the same start and on the same batches.

python examples/unrolled.py
"""

import copy
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torchrecurrent import LEMCell

import layerswap as ls

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Looped(nn.Module):
    def __init__(self, hidden=64):
        super().__init__()
        self.cell, self.head = LEMCell(1, hidden), nn.Linear(hidden, 10)

    def last_state(self, pixels, state):
        for pixel in pixels:
            state = self.cell(pixel, state)
        return state

    def forward(self, images):
        start = images.new_zeros(len(images), self.cell.hidden_size)
        return self.head(self.last_state(images.T[:, :, None], (start, start))[0])


class Unrolled(Looped):
    def last_state(self, pixels, state):
        return ls.unroll(self.cell, pixels, state)[1]


def train(model, epochs, batch=25):
    """The mean loss of each epoch, the accuracy on 297 images held out, and the seconds taken."""
    digits = load_digits()
    images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
    model, images, labels = copy.deepcopy(model).to(DEVICE), images.to(DEVICE), labels.to(DEVICE)
    optimizer, order = torch.optim.Adam(model.parameters(), 3e-3), torch.Generator().manual_seed(0)
    model(images[:batch])  # the first call compiles, in a few seconds
    losses, start = [], time.perf_counter()
    for _ in range(epochs):
        total = 0
        for chosen in torch.randperm(1500, generator=order).split(batch):
            loss = F.cross_entropy(model(images[chosen]), labels[chosen])
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            total += loss.detach() * len(chosen)
        losses.append(float(total) / 1500)
    seconds = time.perf_counter() - start
    with torch.no_grad():
        return losses, float((model(images[1500:]).argmax(1) == labels[1500:]).float().mean()), seconds


def both(epochs):
    torch.manual_seed(0)
    looped, unrolled = Looped(), Unrolled()
    unrolled.load_state_dict(looped.state_dict())
    return {"Python loop": train(looped, epochs), "ls.unroll": train(unrolled, epochs)}


if __name__ == "__main__":
    for name, (losses, accuracy, seconds) in both(epochs=10).items():
        curve = " ".join(f"{loss:.3f}" for loss in losses)
        print(f"{name:12} loss {curve}   accuracy {accuracy:.1%}   {seconds:.1f} s")
