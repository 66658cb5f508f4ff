"""A script as people write it for Hugging Face's Trainer."""

import os

import torch
from torch import nn
from transformers import Trainer, TrainingArguments


class Line(nn.Linear):
    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(super().forward(x), labels)}


model = Line(1, 1)
data = [{"x": x, "labels": 3 * x} for x in torch.linspace(-1, 1, 128).unsqueeze(1)]
arguments = TrainingArguments(
    os.environ["KUBETRAIN_OUTPUT"],
    max_steps=40,
    logging_steps=10,
    optim="sgd",
    learning_rate=0.4,
    lr_scheduler_type="constant",
    use_cpu=True,
)
Trainer(model, arguments, train_dataset=data, callbacks=[]).train()
print(f"rank {arguments.process_index} of {arguments.world_size}: slope {model.weight.item():.2f}")
