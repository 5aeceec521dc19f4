"""A standard nn.Module and a standard LightningModule. Neither imports Surefoot."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional


class ConvNet(nn.Module):
    """Maps images `[batch, 1, 8, 8]` to logits `[batch, class_count]`."""

    def __init__(self, width=16, class_count=10):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
            nn.ReLU(),
        )
        self.classifier = nn.Sequential(
            nn.Linear(32 * width, 64), nn.ReLU(), nn.Linear(64, class_count)
        )

    def forward(self, x):
        return self.classifier(self.features(x).view(len(x), -1))


class LitClassifier(pl.LightningModule):
    """Trains `net` with the cross-entropy loss and Adam."""

    def __init__(self, net, learning_rate=3e-3):
        super().__init__()
        self.net = net
        self.learning_rate = learning_rate

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return functional.cross_entropy(self(x), y)

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.log("val/accuracy", (self(x).argmax(1) == y).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.learning_rate)
