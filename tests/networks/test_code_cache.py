import os
import tempfile
from pathlib import Path

import pytest
from helpers import ENVIRONMENT, cli, quick

from d4pg.networks import code_cache


@pytest.fixture
def launch(monkeypatch, tmp_path):
    """Stands in for XLA, which writes its code unless that is there. Returns the code that it would run."""
    monkeypatch.setattr(code_cache, "folder", lambda: tmp_path / "cache")
    scratch = tempfile.TemporaryDirectory(dir=tmp_path)
    monkeypatch.setattr(code_cache, "_scratch", [scratch])

    def run(code, graph=b"graph"):
        with code_cache.reused(graph):
            file = Path(scratch.name, "entry.pb")
            file.exists() or file.write_text(code)
            return file.read_text()

    return run


def test_code_is_reused_for_the_same_graph_on_the_same_processor(launch, monkeypatch):
    assert [launch("a"), launch("b"), launch("c", b"another")] == ["a", "a", "c"]
    monkeypatch.setattr("platform.machine", lambda: "another")
    assert launch("d") == "d"


def test_any_damage_only_costs_a_compilation(launch):
    launch("the code")
    (path,) = Path("cache").iterdir()
    whole = path.read_bytes()
    for place in range(len(whole)):
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :]):
            path.write_bytes(damaged)
            assert launch("the code") == "the code"


def test_a_cache_that_others_may_write_or_that_cannot_be_written_is_left_alone(launch, monkeypatch):
    launch("a")
    Path("cache").chmod(0o777)
    assert [launch("b"), launch("c")] == ["b", "c"]
    Path("file").touch()
    monkeypatch.setattr(code_cache, "folder", lambda: Path("file/cache"))
    assert launch("d") == "d"


def test_the_least_recently_used_go_first_and_other_files_stay(launch, monkeypatch):
    monkeypatch.setattr(code_cache, "MOST_BYTES", 2500)
    launch("a" * 1000, b"a"), launch("b" * 1000, b"b")
    Path("cache/mine").write_text("x" * 5000)
    for path in Path("cache").iterdir():
        os.utime(path, (0, 0))
    launch("", b"a"), launch("c" * 1000, b"c")
    assert [launch("new", graph)[0] for graph in (b"a", b"c", b"b")] == ["a", "c", "n"] and Path("cache/mine").exists()


@pytest.mark.slow
@pytest.mark.xla
def test_a_second_launch_compiles_nothing_and_gives_the_same_policy(monkeypatch, tmp_path):
    (tmp_path / "it's temporary").mkdir()
    monkeypatch.setitem(ENVIRONMENT, "XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setitem(ENVIRONMENT, "TMPDIR", str(tmp_path / "it's temporary"))
    entries = []
    for run in "ab":
        assert cli("train", **quick(MAX_ENV_STEPS=400, REPRODUCIBLE=True, RUN_DIR=run)).returncode == 0
        entries.append([(path.name, path.stat().st_ino) for path in Path("cache/d4pg").iterdir()])
    assert entries[0] == entries[1] != [] and not list(Path("it's temporary").glob("d4pg-xla-*"))
    assert Path("a/policies/last.npz").read_bytes() == Path("b/policies/last.npz").read_bytes()
