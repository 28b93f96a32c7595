"""Greedy generation with a cache, in float32. The weights are random, in distilgpt2's shapes."""

import runpy
import time
from pathlib import Path

import pytest

import lanewise as lw
from bench.test_graphs import in_turns
from tests.peers import import_transformers

torch = pytest.importorskip("torch")
functional = torch.nn.functional

GPT2 = runpy.run_path(Path(__file__).parents[1] / "examples" / "gpt2.py")["GPT2"]
WIDTH, HEADS, LAYERS, VOCABULARY, PLACES = 768, 12, 6, 50257, 1024
CONFIG = {
    "n_embd": WIDTH,
    "n_head": HEADS,
    "n_layer": LAYERS,
    "n_positions": PLACES,
    "vocab_size": VOCABULARY,
    "layer_norm_epsilon": 1e-5,
}
LINEAR = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
PROMPT, COUNT = list(range(100, 116)), 48


@pytest.fixture(scope="module")
def weights():
    torch.manual_seed(0)
    shapes = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (PLACES, WIDTH)}
    norms = ["ln_f"]
    for h in (f"h.{layer}" for layer in range(LAYERS)):
        norms += [f"{h}.ln_1", f"{h}.ln_2"]
        for name, (rows, columns) in LINEAR.items():
            shapes[f"{h}.{name}.weight"] = (rows * WIDTH, columns * WIDTH)
            shapes[f"{h}.{name}.bias"] = (columns * WIDTH,)
    shapes |= {f"{name}.bias": (WIDTH,) for name in norms}
    scales = {f"{name}.weight": torch.ones(WIDTH) for name in norms}
    return scales | {name: 0.05 * torch.randn(shape) for name, shape in shapes.items()}


def by_hand(w):
    """The same model in as few eager calls as PyTorch allows."""

    def linear(name, x):
        return torch.addmm(w[f"{name}.bias"], x, w[f"{name}.weight"])

    def norm(name, x):
        return functional.layer_norm(x, (WIDTH,), w[f"{name}.weight"], w[f"{name}.bias"])

    def step(tokens, past):
        shape = (LAYERS, 2, 1, HEADS, len(PROMPT) + COUNT, WIDTH // HEADS)
        start, cache = past or (0, w["wte.weight"].new_empty(shape))
        end = start + len(tokens)
        x = w["wte.weight"][tokens] + w["wpe.weight"][start:end]
        for layer in range(LAYERS):
            h = f"h.{layer}"
            qkv = linear(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x))
            qkv = qkv.view(1, len(tokens), 3, HEADS, -1).permute(2, 0, 3, 1, 4)
            cache[layer, ..., start:end, :] = qkv[1:]
            k, v = cache[layer, ..., :end, :]
            y = functional.scaled_dot_product_attention(qkv[0], k, v, is_causal=not start)
            x = x + linear(f"{h}.attn.c_proj", y.transpose(1, 2).reshape(x.shape))
            y = functional.gelu(linear(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x)), approximate="tanh")
            x = x + linear(f"{h}.mlp.c_proj", y)
        return functional.linear(norm("ln_f", x[-1:]), w["wte.weight"]).argmax(-1), (end, cache)

    return step


def by_transformers(w):
    transformers = import_transformers()
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**CONFIG)).eval()
    model.transformer.load_state_dict(w)
    model.to(w["wte.weight"].device)

    def step(tokens, past):
        result = model(tokens[None], past_key_values=past, use_cache=True, logits_to_keep=1)
        return result.logits[0].argmax(-1), result.past_key_values

    return step


def measure(ratio, weights, peer, device, place, faster_by):
    lw.save("memory://gpt2.safetensors", weights)
    model = GPT2(CONFIG, "memory://gpt2.safetensors", device)
    lw.files.delete_file("memory://gpt2.safetensors")
    step = peer({name: weight.to(place) for name, weight in weights.items()})

    def ours():
        return list(model.generate(PROMPT, COUNT))

    @torch.inference_mode()
    def theirs():
        tokens, past, found = torch.tensor(PROMPT, device=place), None, []
        for _ in range(COUNT):
            tokens, past = step(tokens, past)
            found.append(int(tokens[0]))
        return found

    assert ours() == theirs()
    # The pause lets the other library's threads stop spinning.
    runs = in_turns(ours, theirs, count=7, before=lambda: time.sleep(0.2))
    seconds = (run / COUNT for run in runs)
    name = f"eager PyTorch, {peer.__name__.replace('_', ' ')}"
    ratio(f"a token of GPT-2 on {device}", *seconds, peer_name=name, faster_by=faster_by)


@pytest.mark.parametrize("peer", [by_transformers, by_hand])
def test_on_cpu(ratio, weights, peer):
    measure(ratio, weights, peer, lw.device("cpu"), "cpu", 1)


@pytest.mark.parametrize("peer", [by_transformers, by_hand])
def test_on_a_card(ratio, weights, peer, card):
    measure(ratio, weights, peer, card, "cuda", 2)
