"""RMSNorm as an op and a PyTorch module. Run this file to check, tune and profile it."""

from pathlib import Path

import torch

import lanewise as lw

source = Path(__file__).with_suffix(".cu")
forward, backward = lw.RawTemplate(source, "forward"), lw.RawTemplate(source, "backward")
tuned = lw.autotune({"threads": [128, 256, 512]}, key=["w"])


@lw.custom_op(saved=["rstd"], dtypes=[lw.float32, lw.bfloat16], replayable=True)
@tuned
def rms_norm(x, w, eps: float = 1e-5, *, threads):
    y, rstd = lw.empty_like(x), lw.empty(x.shape[:-1], dtype=lw.float32)
    w = lw.broadcast_to(w, x.shape[-1:])  # Refuses another width.
    forward(x.dtype, w.size, threads)[rstd.size, threads](y, rstd, x, w, eps)
    return y, rstd


@rms_norm.gradient
@tuned
def gradient(dy, _, x, w, *, eps, rstd, threads):
    dx, parts = lw.empty_like(x), lw.empty((min(rstd.size, 512), w.size), dtype=lw.float32)
    backward(x.dtype, w.size, threads)[len(parts), threads](dx, parts, dy, x, w, rstd, rstd.size)
    return dx, lw.sum(parts, axis=0).astype(x.dtype, copy=False)


class RMSNorm(torch.nn.RMSNorm):
    op = lw.to_torch(rms_norm, device="sim")  # CUDA tensors still run on their card.

    def forward(self, x):
        return self.op(x, self.weight, self.eps or torch.finfo(torch.float32).eps)


if __name__ == "__main__":
    for dtype in (lw.float32, lw.bfloat16):
        x, w = (lw.random.normal(n, dtype=dtype, device="sim") for n in [(16, 1024), 1024])
        lw.testing.check_gradients(rms_norm, x, w, reference=lw.nn.rms_norm)
        with lw.sim.profile() as profile:
            rms_norm(x, w)
        print(profile)
