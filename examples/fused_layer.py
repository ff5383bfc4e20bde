"""A linear layer with its bias and activation in one kernel, beside the ways that PyTorch has.

python examples/fused_layer.py
"""

import argparse
from functools import partial

import torch
from torch.nn import functional

import anymul
from anymul import timing


def eager(activation, x, weight, bias):
    return activation(functional.linear(x, weight, bias))


def main(command_line=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--shape", type=int, nargs=3, default=(8192, 1024, 8192), metavar=("M", "K", "N"))
    parser.add_argument("--seconds", type=float, default=1.0, help="for each race")
    options = parser.parse_args(command_line)

    m, k, n = options.shape
    x, weight, bias = (
        torch.randn(shape, dtype=torch.bfloat16, device=options.device) for shape in ((m, k), (k, n), (n,))
    )
    weight = (weight / k**0.5).T
    wait = torch.get_device_module(options.device).synchronize
    functions = {
        "gelu": functional.gelu,
        "gelu_tanh": partial(functional.gelu, approximate="tanh"),
        "silu": functional.silu,
    }
    for name, function in functions.items():
        calls = {
            "anymul": partial(anymul.linear, x, weight, bias, name),
            "eager": partial(eager, function, x, weight, bias),
        }
        if x.is_cuda and name != "silu":  # cuBLASLt fuses only GELU, and only in its tanh form
            calls["cuBLASLt"] = partial(torch._addmm_activation, bias, x, weight.T, use_gelu=True)
        torch.testing.assert_close(calls["anymul"](), calls["eager"](), atol=0.02, rtol=0.02)
        seconds = timing.race(
            {who: timing.wall_clock(call, wait) for who, call in calls.items()}, options.seconds
        )
        ours = seconds.pop("anymul")
        ratios = ", ".join(f"{theirs / ours:.2f}x {who}" for who, theirs in seconds.items())
        print(f"{name}: {ours * 1e6:.0f} us, {ratios}")


if __name__ == "__main__":
    main()
