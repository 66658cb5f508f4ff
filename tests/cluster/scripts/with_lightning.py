"""A script as people write it for Lightning. It leaves its logs in the working folder."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.line = nn.Linear(1, 1)

    def training_step(self, x):
        self.log("slope", self.line.weight.sum())
        return nn.functional.mse_loss(self.line(x), 3 * x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)


model = Line()
trainer = lightning.Trainer(callbacks=[], max_epochs=5, num_nodes=2, devices=1, strategy="ddp")
trainer.fit(model, DataLoader(torch.linspace(-1, 1, 128).unsqueeze(1), batch_size=8, shuffle=True))
print(f"rank {trainer.global_rank} of {trainer.world_size}: slope {model.line.weight.item():.2f}")
