import pytest

from anymul import backends

pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("suite", "name"), [("grouped", "graph"), ("grouped", "gradient"), ("invariant", "f32-8")]
)
def test_a_small_race(suite, name):
    from anymul.bench.grouped import races

    result = races.measure(name, races.TABLES[suite, "cpu"][name], backends.find("cpu"), 0, small=True)
    assert result.agrees and min(result.seconds, result.plain_seconds) > 0


@pytest.mark.parametrize("target", ["grouped", "invariant"])
def test_verify(target, capsys):
    from anymul.cli.targets import grouped

    assert grouped.verify(target, backends.find("cpu"), "float32", lambda a, b: None)
    assert capsys.readouterr().out.endswith("ok\n")
