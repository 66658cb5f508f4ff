"""The model as a script for torchrun, with a resume written by hand: rival.py FOLDER PAUSE SAVE_EVERY [TIMEOUT]"""

import datetime
import itertools
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from model import Diary, build_data, build_model, build_optimizer

folder, pause, save_every = Path(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=int(sys.argv[4])) if sys.argv[4:] else None)
model = torch.nn.parallel.DistributedDataParallel(build_model())
optimizer, (x, y) = build_optimizer(model.parameters()), build_data()
diary, checkpoint, done = Diary(folder, dist.get_rank()), folder / "checkpoint.pt", 0
if checkpoint.exists():
    state = torch.load(checkpoint)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    done = state["iteration"]

for iteration in itertools.count(done + 1):
    time.sleep(pause)
    chosen = torch.randint(len(x), (24 // dist.get_world_size(),))
    torch.nn.functional.mse_loss(model(x[chosen]), y[chosen]).backward()
    optimizer.step()
    optimizer.zero_grad()
    diary.note(iteration)
    if iteration % save_every == 0 and dist.get_rank() == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "iteration": iteration}
        torch.save(state, folder / "draft.pt")
        (folder / "draft.pt").replace(checkpoint)
