"""Trains an unchanged GPT-2 and decodes with it: first in plain PyTorch, then under `accelerate()`.

python examples/gpt2.py [--autocast]
"""

import argparse
import contextlib
import copy
import statistics
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import anymul

CONTENDERS = {"PyTorch": contextlib.nullcontext, "anymul": anymul.torch.accelerate}


def train(model, tokens, steps, autocast):
    """The loss and the seconds of each step."""
    torch.manual_seed(1)  # for the same dropout masks in every run
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    losses, seconds = [], []
    for _ in range(steps):
        start = time.perf_counter()
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # which waits for the device
        seconds.append(time.perf_counter() - start)
    return losses, seconds


def compare_training(model, tokens, steps, autocast):
    losses, seconds = {}, {}
    for name, context in CONTENDERS.items():
        with context():
            losses[name], seconds[name] = train(copy.deepcopy(model), tokens, steps, autocast)
    report("a training step", seconds)
    first, last = losses["anymul"][0], losses["anymul"][-1]
    gap = max(abs(theirs - ours) for theirs, ours in zip(*losses.values(), strict=True))
    print(f"the loss goes from {first:.4f} to {last:.4f}, within {gap:.1e} of PyTorch's")
    return losses


def compare_decoding(model, prompt, length, rounds):
    """The host's pace drifts by more than the two differ, so they take many turns."""
    decoded, seconds = {}, {name: [] for name in CONTENDERS}
    limits = {"min_new_tokens": length, "max_new_tokens": length}
    for name in [*CONTENDERS, *reversed(CONTENDERS)] * rounds:
        with CONTENDERS[name]():
            start = time.perf_counter()
            decoded[name] = model.generate(prompt, do_sample=False, pad_token_id=0, **limits).tolist()
            seconds[name].append((time.perf_counter() - start) / length)
    report("a decoded token", seconds)
    print("the tokens", "are the same" if decoded["anymul"] == decoded["PyTorch"] else "differ")


def report(work, seconds):
    theirs, ours = statistics.median(seconds["PyTorch"]), statistics.median(seconds["anymul"])
    print(f"{work}: PyTorch {theirs * 1e3:.2f} ms, anymul {ours * 1e3:.2f} ms, {theirs / ours:.2f}x")


def main(command_line=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--autocast", action="store_true", help="train in bfloat16")
    sizes = {
        "layers": 12,
        "width": 768,
        "vocabulary": 50257,
        "batch": 8,
        "tokens": 1024,
        "steps": 20,
        "decode": 32,
        "rounds": 10,
    }
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args(command_line)

    torch.manual_seed(0)
    config = GPT2Config(
        n_layer=options.layers,
        n_embd=options.width,
        n_head=max(1, options.width // 64),
        vocab_size=options.vocabulary,
        bos_token_id=0,
        eos_token_id=0,
    )
    with torch.device(options.device):
        model = GPT2LMHeadModel(config)
        tokens = torch.randint(1, options.vocabulary, (options.batch, options.tokens))

    losses = compare_training(model, tokens, options.steps, options.autocast)
    if options.decode:
        compare_decoding(model.eval(), tokens[:1, :8], options.decode, options.rounds)
    return losses


if __name__ == "__main__":
    main()
