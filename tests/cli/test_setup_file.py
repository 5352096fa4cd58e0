"""The command on a user's own set-up file."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jgnnlimit._cli import main

SETUP = """import jax.numpy as jnp
import jgnnlimit as jg

def setup():
    model = jg.block_model([[0.8, 0.1], [0.1, 0.5]])
    return {"=cos/2, $": jg.limit(jg.Conv(jnp.cos), model, lambda x: x)}
"""
pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.slow
def test_the_command_runs_and_resumes_a_set_up_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_bytes(SETUP.replace("\n", "\r\n").encode("utf-8-sig"))
    command = "study --setup own.py --out a --sizes 16 256 --repeats".split()  # noqa: SIM905
    assert main([*command, "5"]) == 0
    first = Path("a/results.csv").read_text().splitlines()
    assert main([*command, "200"]) == 0 and set(first) < set(Path("a/results.csv").read_text().splitlines())
    (row,) = csv.DictReader(Path("a/slopes.csv").read_text().splitlines())
    assert row["label"] == "'=cos/2, $" and float(row["slope"]) == pytest.approx(-0.5, abs=0.08)
    assert Path("a/convergence.pdf").read_bytes().startswith(b"%PDF")
    Path("own.py").write_text(SETUP.replace("0.8", "0.7"))
    assert main([*command, "5"]) == 1 and "another set-up" in capsys.readouterr().err
    Path("own.py").write_text(SETUP.replace("=cos/2, $", "second"))
    assert main([*command, "5"]) == 0
    rows = csv.DictReader(Path("a/slopes.csv").read_text().splitlines())
    assert [row["label"] for row in rows] == ["second", "'=cos/2, $"]


@pytest.mark.slow
def test_a_set_up_file_takes_a_fan_out_of_1(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(
        SETUP.replace("block_model([[0.8, 0.1], [0.1, 0.5]])", "NeighborSampling(1 - jnp.eye(5))")
    )
    assert main("study --setup own.py --out a --sizes 1 2 --repeats 2".split()) == 0  # noqa: SIM905
    assert [row["n"] for row in csv.DictReader(Path("a/results.csv").read_text().splitlines())] == list("1122")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("model =", "model = =", 'own.py", line 5'),
        ("0.8", "8", 'own.py", line 5'),
        ("def setup()", "def setup(seed)", "setup() missing 1 required"),
        ("def setup", "def main", "must define setup()"),
        ("return {", "return {1: 2, ", "which returns {label: jg.limit"),
    ],
)
def test_a_mistake_in_a_set_up_file_points_to_its_line(tmp_path, monkeypatch, capsys, old, new, cause):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(SETUP.replace(old, new))
    assert main(["study", "--setup", "own.py", "--out", "a"]) == 1
    assert cause in capsys.readouterr().err and not Path("a").exists()


def test_a_set_up_file_keeps_its_folder_and_flags_to_itself(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["jgnnlimit", "study"])
    Path("data").mkdir()
    script = "import argparse, os\nos.chdir('data')\nargparse.ArgumentParser().parse_args()\n"
    Path("own.py").write_text(script + SETUP.replace("jnp.cos", "jnp.log"))
    assert main(["study", "--setup", "own.py", "--out", "a"]) == 1
    assert "jgnnlimit: '=cos/2, $': the network or its limit gives NaN" in capsys.readouterr().err
    assert (tmp_path / "a/manifest.json").exists() and sys.argv == ["jgnnlimit", "study"]


@pytest.mark.slow
def test_the_command_ends_when_one_of_its_studies_fails(tmp_path):
    broken = "return {'log': jg.limit(jg.Conv(jnp.log), model, lambda x: x), "
    (tmp_path / "own.py").write_text(SETUP.replace("return {", broken))
    command = [sys.executable, "-m", "jgnnlimit", *"study --setup own.py --out a --sizes 4096".split()]  # noqa: SIM905
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    ended = subprocess.run(
        [*command, "--repeats", "1000000"], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120
    )
    assert ended.returncode == 1 and ended.stderr.startswith("jgnnlimit: 'log': the network or its limit gives NaN")


@pytest.mark.slow
def test_the_command_prints_the_errors_of_a_local_limit(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    local = SETUP.replace("0.5]])", "0.5]], edges=jg.Bernoulli(mean_degree=3))").replace("jg.limit", "jg.local_limit")
    Path("own.py").write_text(
        local.replace("x: x)", "x: x, jax.random.key(0))").replace("import jax.", "import jax, jax.")
    )
    assert main("study --setup own.py --out a --sizes 16 64 --repeats 3".split()) == 0  # noqa: SIM905
    assert "mean pooled" in capsys.readouterr().out
