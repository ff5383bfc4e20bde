"""Quantises a pretrained language model, and compares its decoding speed and perplexity with float32's.

    python examples/quantised_model.py [--model NAME_OR_FOLDER] [--text FILE] [--formats int8 int4]

It needs `transformers`, which downloads the model the first time.
"""

import argparse
import copy
import inspect
import json
import statistics
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import anymul


def perplexity(model, tokens):
    return model(tokens, labels=tokens).loss.exp().item()


def seconds_per_token(model, prompt, count):
    """Returns the median time of one greedy step, with the keys and values cached."""
    step, times = model(prompt), []
    for _ in range(count):
        start = time.perf_counter()
        step = model(step.logits[:, -1:].argmax(-1), past_key_values=step.past_key_values)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def dequantised(model):
    """Returns a copy of a quantised model in which PyTorch multiplies by the same values."""
    twin = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if isinstance(layer, anymul.torch.QuantizedLinear):
            plain = torch.nn.Linear(layer.in_features, layer.out_features, device="meta")
            plain.weight, plain.bias = torch.nn.Parameter(layer.weight), layer.bias
            twin.set_submodule(name, plain)
    return twin


@torch.no_grad()
def compare(model, tokens, formats, steps):
    """Yields each format's name, tokens a second and perplexity, and that of its dequantised weights."""
    yield "float32", 1 / seconds_per_token(model, tokens[:, :16], steps), *[perplexity(model, tokens)] * 2
    for format in formats:
        quantised = anymul.torch.quantize(copy.deepcopy(model), format, skip=["lm_head"])
        anymul.torch.quantize(quantised, "int8")  # the output layer, which 4 bits would ruin
        speed = 1 / seconds_per_token(quantised, tokens[:, :16], steps)
        yield format, speed, perplexity(quantised, tokens), perplexity(dequantised(quantised), tokens)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--text", type=Path, help="in UTF-8; by default, the documentation of Python's json")
    parser.add_argument("--formats", nargs="+", default=["int8", "int4"])
    parser.add_argument("--tokens", type=int, default=256, help="of the text, for the perplexity")
    parser.add_argument("--steps", type=int, default=48, help="tokens to decode")
    options = parser.parse_args()

    text = options.text.read_text("utf-8-sig") if options.text else inspect.getdoc(json.loads) + json.__doc__
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=options.tokens).input_ids
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    print(f"{'weights':<10}{'tokens/s':>10}{'speed':>8}{'perplexity':>12}{'dequantised':>13}")
    plain = None
    for name, speed, ours, theirs in compare(model, tokens, options.formats, options.steps):
        plain = plain or speed
        print(f"{name:<10}{speed:>10.1f}{speed / plain:>7.2f}x{ours:>12.3f}{theirs:>13.3f}", flush=True)


if __name__ == "__main__":
    main()
