"""Programs on the models of `transformers`. All but MiniLM have random weights."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anymul.backends.base import Unavailable
from anymul.bench.programs.catalogue import Setup, Step
from anymul.bench.programs.networks import descend

transformers: Any = importlib.import_module("transformers")  # its configs take more than they declare

MINILM, MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
_VOCABULARY = 30522  # BERT's
_SENTENCES = 4  # in a step of MiniLM


def _encoder_sizes(setup: Setup) -> dict[str, int]:
    """Return the sizes of BERT-base and ViT-B, with fewer layers on the CPU."""
    width, layers = setup.pick((768, 12), (768, 2), (64, 1))
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": width // 64,
        "num_hidden_layers": layers,
    }


def _padded_text(setup: Setup, batch: int, length: int) -> dict[str, Tensor]:
    ends = torch.randint(length // 2, length + 1, (batch, 1), device=setup.device)
    return {
        "input_ids": torch.randint(_VOCABULARY, (batch, length), device=setup.device),
        "attention_mask": (torch.arange(length, device=setup.device) < ends).long(),
    }


def bert_embedding(setup: Setup) -> Step:
    model = transformers.BertModel(transformers.BertConfig(**_encoder_sizes(setup))).eval()
    batch, lengths = setup.pick(32, 4, 2), setup.sizes(*setup.pick((32, 256), (16, 128), (8, 40)))

    @torch.inference_mode()
    def step() -> Tensor:
        return model(**_padded_text(setup, batch, next(lengths))).last_hidden_state.mean(1)

    return step


def bert_tuning(setup: Setup) -> Step:
    config = transformers.BertConfig(**_encoder_sizes(setup), num_labels=4)
    model = transformers.BertForSequenceClassification(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    batch, lengths = setup.pick(32, 4, 2), setup.sizes(*setup.pick((64, 192), (16, 96), (8, 40)))

    def step() -> Tensor:
        labels = torch.randint(4, (batch,), device=setup.device)
        output = model(**_padded_text(setup, batch, next(lengths)), labels=labels)
        descend(optimizer, output.loss)
        return output.logits

    return step


def vit_training(setup: Setup) -> Step:
    side = setup.pick(224, 64, 32)
    config = transformers.ViTConfig(**_encoder_sizes(setup), image_size=side, num_labels=1000)
    model = transformers.ViTForImageClassification(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    batches = setup.sizes(*setup.pick((20, 44), (4, 28), (2, 12)))

    def step() -> Tensor:
        images = torch.randn(next(batches), 3, side, side, device=setup.device)
        output = model(pixel_values=images, labels=torch.randint(1000, images.shape[:1], device=setup.device))
        descend(optimizer, output.loss)
        return output.logits

    return step


def generation(setup: Setup) -> Step:
    """Each step reads a batch of prompts and decodes a few tokens.

    The tokens fed back are seeded, since a last bit could change the likeliest and all that follows it.
    """
    width, layers, vocabulary = setup.pick((2048, 8, 32000), (512, 4, 8000), (256, 1, 500))
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 256,
        num_hidden_layers=layers,
        vocab_size=vocabulary,
        eos_token_id=None,
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, attn_implementation="eager"
    ).eval()
    batch, tokens = setup.pick((4, 8), (1, 8), (2, 2))
    lengths = setup.sizes(*setup.pick((16, 512), (8, 200), (4, 40)))

    seeded = transformers.LogitsProcessorList([lambda text, scores: torch.rand_like(scores)])
    options = {"max_new_tokens": tokens, "output_logits": True, "return_dict_in_generate": True}

    def step() -> Tensor:
        text = torch.randint(vocabulary, (batch, next(lengths)), device=setup.device)
        mask = torch.ones_like(text)
        return model.generate(text, attention_mask=mask, logits_processor=seeded, **options).logits[-1]

    return step


def minilm(setup: Setup) -> Step:
    folder = _downloaded(MINILM, "config.json", "model.safetensors").parent
    transformers.logging.disable_progress_bar()
    model = transformers.BertModel.from_pretrained(folder).eval()
    return _embedding_sentences(setup, lambda inputs: model(**inputs).last_hidden_state)


def minilm_in_onnx_runtime(setup: Setup) -> Step:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    path = _downloaded(MINILM_ONNX, "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def encode(inputs: dict[str, Tensor]) -> Tensor:
        return torch.from_numpy(session.run(None, {name: x.numpy() for name, x in inputs.items()})[0])

    return _embedding_sentences(setup, encode)


def _embedding_sentences(setup: Setup, encode: Callable[[dict[str, Tensor]], Any]) -> Step:
    lengths = setup.sizes(6, setup.pick(128, 128, 24))

    def embed(length: int) -> Tensor:
        text = torch.randint(1000, _VOCABULARY, (1, length))
        masks = {"attention_mask": torch.ones_like(text), "token_type_ids": torch.zeros_like(text)}
        return encode({"input_ids": text, **masks}).mean(1)

    return torch.inference_mode()(lambda: torch.cat([embed(next(lengths)) for _ in range(_SENTENCES)]))


def _downloaded(repository: str, *names: str) -> Path:
    """Return the last file's path in Hugging Face's cache. A benchmark downloads nothing itself."""
    from huggingface_hub import try_to_load_from_cache

    paths = [try_to_load_from_cache(repository, name) for name in names]
    if not all(isinstance(path, str) for path in paths):
        raise Unavailable(f"it needs `hf download {repository} {' '.join(names)}`")
    return Path(str(paths[-1]))
