"""The RMSNorm example inside PyTorch, against torch.compile's."""

import functools

import pytest

from bench.test_graphs import in_turns

torch = pytest.importorskip("torch")

ROWS, WIDTH, STEPS = 16384, 4096, 10


def both_passes(module, x, seed):
    y = module(x)
    return y, *torch.autograd.grad(y, (x, module.weight), seed)


def captured(step):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def finished(step):
    for _ in range(STEPS):
        step()
    torch.cuda.synchronize()


@pytest.mark.parametrize("way", ["called", "in a CUDA graph"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rms_norm(card, ratio, dtype, way):
    from examples.rms_norm.rms_norm import RMSNorm

    options = {"device": "cuda", "dtype": getattr(torch, dtype)}
    x, seed = torch.randn(ROWS, WIDTH, **options), torch.randn(ROWS, WIDTH, **options)
    modules = [RMSNorm(WIDTH, **options), torch.compile(torch.nn.RMSNorm(WIDTH, **options))]
    steps = [functools.partial(both_passes, each, x.requires_grad_(), seed) for each in modules]
    for ours, theirs in zip(steps[0](), steps[1](), strict=True):
        tolerance = 1e-4 if dtype == "float32" else 2e-2
        torch.testing.assert_close(
            ours, theirs, rtol=tolerance, atol=tolerance * theirs.std().item()
        )
    del ours, theirs
    steps = steps if way == "called" else list(map(captured, steps))
    times = in_turns(*(functools.partial(finished, step) for step in steps))
    name, work = f"RMSNorm in {dtype}, both passes, {way}", {"ours_work": STEPS, "peer_work": STEPS}
    ratio(name, *times, peer_name="torch.compile", at_most=1, **work)
