"""A script as people write it for torchrun."""

import os
import sys
from pathlib import Path

import torch
from torch import distributed, nn

distributed.init_process_group("gloo")
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
x = torch.tensor([[-1.0], [1.0]]) + distributed.get_rank() / 2
for step in range(1, int(sys.argv[1]) + 1):
    loss = nn.functional.mse_loss(model(x), 3 * x)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    assert loss.isfinite(), step
print(f"rank {distributed.get_rank()} of {distributed.get_world_size()}: slope {model.module.weight.item():.2f}")
torch.save(model.state_dict(), Path(os.environ["KUBETRAIN_OUTPUT"], "model.pt"))
distributed.barrier()
distributed.destroy_process_group()
