"""Models with the usual device mistakes. The golden reports quote this file's line numbers."""

import torch
from torch import nn


class Leaky(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Linear(width, width)
        self.norm = nn.BatchNorm1d(width)
        self.heads = [nn.Linear(width, 2), nn.Linear(width, 2)]
        self.gains = {"a.b": (nn.Parameter(torch.ones(width)),)}
        self.mask = torch.ones(width)
        self.mean = self.norm.running_mean

    def forward(self, x):
        return self.heads[0](self.norm(self.stem(x)))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 4)
        self.encoder = Encoder()

    def forward(self, tokens):
        return self.encoder(self.embed(tokens))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6)

    def forward(self, x):
        start = torch.zeros(1, x.shape[1], 6)
        return self.lstm(x, (start, start))[0]


def deep(blocks=40):
    def block():
        return nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU())

    return nn.ModuleDict(
        {"stem": nn.Linear(4, 16), "blocks": nn.Sequential(*[block() for _ in range(blocks)])}
    )


def odd():
    model = deep()
    model.blocks[17][0].bias = nn.Parameter(torch.empty(16, device="meta"))
    model.blocks[30].half()
    model.stem.requires_grad_(False)
    return model
