"""Train a small network on scikit-learn's digits, with each batch shared among devices.

    python examples/digits.py cpu
    python examples/digits.py sim:0 sim:1
    mpiexec -n 2 python examples/digits.py cpu

The data is the test set of "Optical Recognition of Handwritten Digits" (E. Alpaydin and
C. Kaynak, UCI Machine Learning Repository, CC BY 4.0).
"""

import sys

import numpy as np
from sklearn.datasets import load_digits

import lanewise as lw

EPOCHS, BATCH, HIDDEN, RATE, MOMENTUM, HELD_OUT = 12, 96, 64, 0.2, 0.9, 357

names = sys.argv[1:] or ["cpu"]
lw.configure("sim", count=len(names))
replicas = lw.parallel_device(names)

# Every rank draws the same numbers.
draw = np.random.default_rng(0)
images, labels = load_digits(return_X_y=True)
images = (images / 16).astype(np.float32)
test, train = np.split(draw.permutation(len(images)), [HELD_OUT])
shapes = [(64, HIDDEN), (HIDDEN,), (HIDDEN, 10), (10,)]
weights = [lw.asarray(draw.normal(0, 0.1, x), dtype="float32", device=replicas) for x in shapes]
velocities = [lw.zeros_like(x) for x in weights]


def logits(weights, x):
    first, first_bias, second, second_bias = weights
    return lw.tanh(x @ first + first_bias) @ second + second_bias


def loss(weights, x, one_hot):
    return -lw.mean(lw.sum(lw.nn.log_softmax(logits(weights, x)) * one_hot, axis=1))


@lw.function
def step(x, one_hot):
    value, grads = lw.value_and_grad(loss)(weights, x, one_hot)
    for weight, velocity, grad in zip(weights, velocities, grads, strict=True):
        velocity[...] = MOMENTUM * velocity + replicas.all_reduce(grad, "mean")
        weight -= RATE * velocity
    return replicas.all_reduce(value, "mean")


def local(x):
    return replicas.unpack(x)[replicas.local_replicas[0]].numpy()


one_hots = np.eye(10, dtype=np.float32)[labels]
for epoch in range(EPOCHS):
    batches = draw.permutation(train).reshape(-1, BATCH)
    total = sum(step(replicas.shard(images[i]), replicas.shard(one_hots[i])) for i in batches)
    if lw.rank() == 0:
        print(f"epoch {epoch}: loss {local(total) / len(batches):.6f}")

guesses = local(logits(weights, lw.asarray(images[test]))).argmax(axis=1)
if lw.rank() == 0:
    print(f"test accuracy {np.mean(guesses == labels[test]):.4f} on {replicas.size} devices")
