"""Plain PyTorch: trains a small network with our RMSNorm, and again with PyTorch's own."""

import torch
from rms_norm import RMSNorm


def losses(norm, dtype, device, steps=10, width=256):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, width), norm(width), torch.nn.Linear(width, 1))
    x = torch.randn(64, 16).to(device, dtype)
    optimizer = torch.optim.SGD(model.to(device, dtype).parameters(), lr=0.003)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), x[:, :1] - x[:, 1:2])
        loss.backward()
        optimizer.step()
        yield loss.item()


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for dtype in (torch.float32, torch.bfloat16):
        runs = [list(losses(norm, dtype, device)) for norm in (RMSNorm, torch.nn.RMSNorm)]
        for ours, theirs in zip(*runs, strict=True):
            print(f"{dtype}: loss {ours:.5f}, with torch.nn.RMSNorm {theirs:.5f}")
