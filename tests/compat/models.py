"""The user's side of the stored models. The pickles name these classes, so they must stay as they are."""

import torch
import torch.nn.functional as F
from torch import nn


class NormAct(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, self.training
        ).tanh()


class Borrower(nn.Module):
    """Takes its convolution's weights, and never calls it."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, groups=4)

    def forward(self, x):
        return F.conv2d(x, self.conv.weight, self.conv.bias, padding=1, groups=4)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.taps, self.gain = nn.Parameter(torch.randn(4, 1, 3, 3)), nn.Parameter(torch.rand(4))
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("var", torch.ones(4))

    def forward(self, x):
        x = F.conv2d(x, self.taps, padding=1, groups=4)
        return F.batch_norm(x, self.mean, self.var, self.gain, training=self.training)


class Delegating(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) * 2


class SharedActivation(nn.Module):
    def __init__(self):
        super().__init__()
        self.widen, self.relu = nn.Conv2d(4, 6, 1), nn.ReLU()

    def forward(self, x):
        return self.relu(self.widen(self.relu(x)))


class Volumes(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv3, self.conv1 = nn.Conv3d(4, 4, 1, groups=4), nn.Conv1d(4, 4, 3, groups=4)
        self.sync, self.norm = nn.SyncBatchNorm(4), nn.BatchNorm1d(4)

    def forward(self, x):
        return self.norm(self.sync(self.conv1(self.conv3(x[:, :, None]).flatten(2))))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.cell = nn.LSTM(6, 3, bidirectional=True), nn.LSTMCell(6, 5)

    def forward(self, x):
        y, _ = self.lstm(x[0])
        return self.cell(y[0], self.cell(y[1]))[0]


class OtherNorms(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.Sequential(
            nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, track_running_stats=True), nn.LayerNorm(6), nn.RMSNorm(6)
        )
        self.gain = nn.Parameter(torch.rand(6))

    def forward(self, x):
        return F.layer_norm(self.norms(x).sin(), (6,), self.gain)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.rnn = nn.GRU(6, 6), nn.RNN(6, 6)
        self.cells = nn.Sequential(nn.GRUCell(6, 6), nn.RNNCell(6, 5))

    def forward(self, x):
        return self.cells(self.rnn(self.gru(x[0])[0])[0][-1])


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)

    def forward(self, x):
        return F.relu(self.norm(self.conv(x)) + x)


def trained(model, x):
    """The outputs of two training steps, and the state that they leave."""
    optimizer, outputs = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in range(2):
        optimizer.zero_grad()
        y = model(x)
        y.sin().sum().backward()
        optimizer.step()
        outputs.append(y.detach())
    return outputs, {name: tensor.clone() for name, tensor in model.state_dict().items()}
