"""The examples and the commands, at small sizes."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from anymul.accuracy import distances
from anymul.cli import app


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


def test_kmeans(capsys):
    script = example("kmeans")
    points = np.float32([[0, 0], [0, 2], [9, 0], [9, 2]])
    centres, labels, errors = script["kmeans"](points, points[[0, 3]], 2)
    assert (centres.tolist(), labels.tolist(), errors) == ([[0, 1], [9, 1]], [0, 0, 1, 1], [2, 1])
    script["main"](["--points=500", "--clusters=8", "--steps=2"])
    assert capsys.readouterr().out.count("mean squared distance") == 2


def test_shortest_paths(capsys):
    script, vertices = example("shortest_paths"), np.arange(40)
    steps = vertices - vertices[:, None]
    chain = np.where((steps == 0) | (steps == 1), 7 * steps, script["NO_PATH"]).astype(np.int32)
    assert (script["shortest_paths"](chain) == np.where(steps >= 0, 7 * steps, script["NO_PATH"])).all()
    script["main"](["--vertices=40", "--degree=40"])
    assert capsys.readouterr().out.startswith("100.0% of the pairs")


def test_semantic_search(tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "green", "apple", "sea"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(tmp_path)
    (tmp_path / "notes.txt").write_text("red apple\n\ngreen sea\ngreen apple\n")
    example("semantic_search")["main"](
        [str(tmp_path / "notes.txt"), "Green sea", f"--model={tmp_path}", "--top=1"]
    )
    assert capsys.readouterr().out == "Green sea\n  1.000  green sea\n"


def test_bench_checks_and_times_each_case():
    result = CliRunner().invoke(
        app, ["bench", "distances", "--device=cpu", "--small", "--budget=0.001", "--peers=none"]
    )
    assert result.exit_code == 0, result.output
    assert result.output.count(" ms; ok") == 10


def test_bench_searches_a_file_of_points(tmp_path):
    np.save(path := tmp_path / "points.npy", distances.points("positive", "float32", 1, 200, 48)[1])
    words = ["bench", "distances", "--device=cpu", "--budget=0.001", "--peers=none"]
    output = CliRunner().invoke(app, [*words, f"--data={path}"]).output
    assert output.count("20x180x48") == output.count(" ms; ok") == 2
    assert CliRunner().invoke(app, [*words, "--data=positive"]).exit_code == 2


def test_verify_reports_a_fault(monkeypatch):
    monkeypatch.setattr(distances, "FAMILIES", {"normal": distances.FAMILIES["normal"]})
    monkeypatch.setattr(distances, "EUCLIDEAN_UNITS", 0)
    result = CliRunner().invoke(app, ["verify", "distances", "--device=cpu"])
    assert (result.exit_code, result.output.count(" ok"), result.output.count("FAILED")) == (1, 11, 1)
