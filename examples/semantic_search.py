"""Finds the lines of a text file that are closest in meaning to each query.

python examples/semantic_search.py notes.txt "how do I undo a commit?" [--model NAME] [--top 3]

It needs the `transformers` package, which downloads the model on first use.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

import anymul


@torch.no_grad()
def embed(model, tokenizer, sentences, batch=64):
    """Return the mean of each sentence's token vectors."""
    parts = []
    for start in range(0, len(sentences), batch):
        tokens = tokenizer(
            sentences[start : start + batch], padding=True, truncation=True, return_tensors="pt"
        )
        mask = tokens.to(model.device).attention_mask[..., None]
        parts.append((model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))
    return torch.cat(parts)


def main(command_line=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("queries", nargs="+")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--top", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args(command_line)

    lines = [line for line in options.file.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    if not lines:
        parser.error(f"{options.file} has no text")
    model = AutoModel.from_pretrained(options.model).to(options.device)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    queries, corpus = (embed(model, tokenizer, sentences) for sentences in (options.queries, lines))
    distances, indices = anymul.nearest(queries, corpus, min(options.top, len(lines)), "cosine")
    for query, row, found in zip(options.queries, distances.tolist(), indices.tolist(), strict=True):
        print(query)
        for distance, index in zip(row, found, strict=True):
            print(f"  {1 - distance:.3f}  {lines[index]}")


if __name__ == "__main__":
    main()
