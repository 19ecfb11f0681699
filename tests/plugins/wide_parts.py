"""Models with a `width`, and an optimizer that declares its width exponent."""

import torch
import torch.nn.functional as F
from torch import nn


class LanguageModel(nn.Module):
    """`head` is "untied", "tied", "bypassed" (its weight is used, and its forward is not) or "missing"."""

    def __init__(self, vocab_size, width, head):
        super().__init__()
        self.head_kind = head
        self.embedding = nn.Embedding(vocab_size, width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        nn.init.normal_(self.up.weight, std=0.02)
        if head != "missing":
            self.head = nn.Linear(width, vocab_size)
        if head == "tied":
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.down(self.up(self.embedding(tokens)).tanh())
        if self.head_kind == "missing":
            return F.linear(x, self.embedding.weight)
        return F.linear(x, self.head.weight) if self.head_kind == "bypassed" else self.head(x)


class ScalableRMSprop(torch.optim.RMSprop):
    width_exponent = 0.5
