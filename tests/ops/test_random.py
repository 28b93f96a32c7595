import pickle

import numpy as np
import pytest

import lanewise as lw
from lanewise.random import Generator

LARGE = 300_000


def philox(counter, seed):
    """The rounds as the paper gives them, on Python's integers."""
    words, keys = [counter % 2**32, counter >> 32, 0, 0], [seed % 2**32, seed >> 32]
    for _ in range(10):
        high0, low0 = divmod(0xD2511F53 * words[0], 2**32)
        high1, low1 = divmod(0xCD9E8D57 * words[2], 2**32)
        words = [high1 ^ words[1] ^ keys[0], low1, high0 ^ words[3] ^ keys[1], low0]
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    return words


@pytest.mark.parametrize("count", [3, LARGE])
def test_the_bits_are_philox(device, count):
    # The published answer of Random123 for a counter and a key of zeros.
    assert philox(0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    seed, first = 2**64 - 12345, 2**32 - 2
    words = lw.get_op("Philox")(seed=seed, first=first, count=count).numpy().view(np.uint32)
    for i in (0, 1, count - 1):
        assert words[i].tolist() == philox(first + i, seed)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_gpu_draws_the_hosts_bits(gpu, dtype):
    def draw(device):
        generator, options = Generator(5), {"dtype": dtype, "device": device}
        yield generator.normal(LARGE, mean=3, std=0.1, **options)
        yield generator.uniform((7, 9), low=-2, high=5, **options)
        yield generator.integers(-5, 3 * 2**61, 99, device=device)
        yield generator.permutation(99, device=device)

    for ours, hosts in zip(draw(gpu), draw("cpu"), strict=True):
        assert ours.device is gpu
        assert ours.numpy().tobytes() == hosts.numpy().tobytes()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_normal_numbers_are_box_and_mullers(dtype):
    first, second = Generator(1).uniform((9999, 2), dtype=dtype).numpy().astype(np.longdouble).T
    expected = np.sqrt(-2 * np.log1p(-first)) * np.sin(
        (second - 0.5) * np.arccos(np.longdouble(-1))
    )
    actual = Generator(1).normal(9999, dtype=dtype).numpy()
    np.testing.assert_allclose(actual, expected, rtol=4 * np.finfo(dtype).eps)


def test_the_distributions_are_right():
    stats, generator = pytest.importorskip("scipy.stats"), Generator(2)
    assert (
        stats.kstest(generator.normal(LARGE, mean=1, std=2).numpy(), stats.norm(1, 2).cdf)[1] > 0.01
    )
    assert stats.kstest(generator.uniform(LARGE, dtype="float32").numpy(), "uniform")[1] > 0.01
    dice = generator.integers(-3, 4, LARGE, dtype="int8").numpy()
    assert stats.chisquare(np.bincount(dice + 3))[1] > 0.01
    # A plain remainder would make the lowest third twice as likely.
    wide = generator.integers(3 * 2**62, shape=LARGE, dtype="uint64").numpy()
    assert stats.chisquare(np.bincount((wide >> 62).astype(int)))[1] > 0.01
    assert sorted(generator.permutation(50).tolist()) == list(range(50))
    assert lw.max(generator.uniform(LARGE, dtype="bfloat16")).item() == 1 - 2**-8


def test_a_generator_goes_on_and_can_be_restored():
    lw.random.seed(9)
    generator = Generator(9)
    first = generator.uniform(3).tolist()
    saved = pickle.dumps(generator)
    assert lw.random.uniform(3).tolist() == first
    assert first != generator.uniform(3).tolist() == pickle.loads(saved).uniform(3).tolist()
    assert Generator().seed != Generator().seed
    assert (generator.normal().shape, generator.integers(3, shape=(0, 2)).shape) == ((), (0, 2))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Generator(-1), "cannot be negative"),
        (lambda: Generator(2**64), r"below 2\*\*64"),
        (lambda: Generator(0.5), "must be an integer"),
        (lambda: lw.random.integers(3, 3), "empty"),
        (lambda: lw.random.integers(300, dtype="uint8"), "not within uint8"),
        (lambda: lw.random.normal(std=-1), "std"),
        (lambda: lw.random.uniform(dtype="int32"), "real floats"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(lw.errors.Error, match=message):
        mistake()
