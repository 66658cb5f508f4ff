"""A loop of one's own on a device: its generator, its loss scale and its optimizer's state come back."""

import contextlib
import types

import pytest
import torch
from torch import nn

import kubetrain as kt


def train(device, output=None, fails_at=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(0.3), nn.Linear(32, 1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**18, growth_interval=3)
    loader = torch.utils.data.DataLoader(torch.randn(48, 8), 8, shuffle=True)
    kept = {"model": model, "optimizer": optimizer, "scaler": scaler, "checkpoint": {"trigger": "1 iteration"}}
    plain = contextlib.nullcontext(types.SimpleNamespace(epochs=range, batches=iter, iteration=0))
    with kt.Session(output=output, **kept) if output else plain as session:
        for _ in session.epochs(3):
            for batch in session.batches(loader):
                if session.iteration == fails_at:
                    raise ZeroDivisionError
                optimizer.zero_grad()
                with torch.autocast(device.type, torch.float16):
                    loss = model(batch.to(device)).float().square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
    return model.state_dict(), scaler.get_scale()


def test_a_loop_with_a_loss_scale_goes_on_exactly(tmp_path, device):
    with pytest.raises(ZeroDivisionError):
        train(device, tmp_path, 8)
    torch.testing.assert_close(train(device, tmp_path), train(device), rtol=0, atol=0)
