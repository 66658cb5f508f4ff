import contextlib
import itertools

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import kubetrain as kt

# isort: split
from common import BATCH_SIZE, FOLDER, GPT, IS_RIVAL, RANK, SAVES, TOKENS, note

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(GPT())
optimizer = torch.optim.AdamW(model.parameters())
loader, done = DataLoader(TOKENS, BATCH_SIZE, sampler=DistributedSampler(TOKENS)), 0
if SAVES and (FOLDER / "own.pt").exists():
    weights, state, done = torch.load(FOLDER / "own.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)

with contextlib.nullcontext() if IS_RIVAL else kt.Session(model=model, optimizer=optimizer) as session:
    for tokens in session.batches(loader) if session else itertools.islice(loader, done, None):
        optimizer.zero_grad()
        (loss := model(tokens)).backward()
        optimizer.step()
        kt.report(loss=loss)
        note(done := (session.iteration if session else done) + 1)
        if SAVES and RANK == "0" and done % 100 == 0:
            torch.save((model.state_dict(), optimizer.state_dict(), done), FOLDER / "own.pt")
