"""The large model under FSDP2 and torchrun, resuming from a distributed checkpoint: sharded_rival.py FOLDER

It is built on the meta device, as the quickest scripts do. It saves once, and so no kill meets a save.
"""

import itertools
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from model import Diary, build_optimizer, build_stack
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
diary, checkpoint = Diary(sys.argv[1], dist.get_rank()), Path(sys.argv[1], "checkpoint")
with torch.device("meta"):
    model = build_stack()
mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
for module in (*model, model):
    fully_shard(module, mesh=mesh)
model.to_empty(device="cpu")
optimizer, is_resumed = build_optimizer(model.parameters()), (checkpoint / ".metadata").exists()


def state():
    return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer), strict=True))


if is_resumed:
    dcp.load(loaded := state(), checkpoint_id=checkpoint)
    set_state_dict(model, optimizer, **loaded)
else:
    for parameter in model.parameters():
        parameter.detach().to_local().normal_(std=0.02)

for iteration in itertools.count(1 + is_resumed):
    diary.note(iteration)
    model(torch.randn(2, 2048)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if iteration == 1:
        dcp.save(state(), checkpoint_id=checkpoint)
