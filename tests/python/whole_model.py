"""A small model with a module of every family, and its training step."""

import torch
from torch import nn

import seqfuse

MAX_NORM = 0.05  # small enough that every step is clipped


class Model(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.planes = nn.Sequential(
            seqfuse.DepthwiseConv2d(6, 6, 3, padding=1, groups=6), seqfuse.MaxPool2d((2, 1))
        )
        self.columns = nn.Sequential(
            seqfuse.DepthwiseConv1d(12, 12, 5, padding=2, groups=12), seqfuse.MaxPool1d(2)
        )
        self.lstm = seqfuse.LSTM(12, 16, 2, dropout=dropout, bidirectional=True)
        self.classes = nn.Linear(32, 7)
        self.ctc = seqfuse.CTCLoss()

    def forward(self, images, lengths, targets, target_lengths):
        frames = self.columns(self.planes(images).flatten(1, 2)).permute(2, 0, 1)
        logits = self.classes(self.lstm(frames, lengths=lengths)[0])
        penalty = seqfuse.l2_loss(logits) / len(lengths)
        return self.ctc(logits, targets, lengths, target_lengths) + 1e-3 * penalty


def draw_batch(device, dtype=torch.float32, frames=40, count=8):
    images = torch.randn(count, 6, 4, frames, dtype=dtype)
    lengths = torch.randint(10, frames // 2 + 1, (count,))
    targets = torch.randint(1, 7, (count, 5)), torch.randint(6, (count,))
    return [tensor.to(device) for tensor in (images, lengths, *targets)]


def train_step(model, batch, max_norm=MAX_NORM):
    model.zero_grad()
    loss = model(*batch)
    loss.backward()
    seqfuse.clip_grad_norm_(model.parameters(), max_norm)
    torch.optim.SGD(model.parameters(), 0.1).step()
    return loss.detach()


def weights_of(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])
