"""The `jgnnlimit` command."""

import csv

import matplotlib.image
import numpy as np
import pytest

import jgnnlimit as jg
from jgnnlimit._cli import main
from jgnnlimit._study import store


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda command: (main(command.split()), *capsys.readouterr())


@pytest.mark.slow
def test_study_writes_a_table_and_a_figure_and_extends(run, tmp_path):
    command = "study --out a --aggregations conv max --dims 1 --depth 1 --sizes 16 64 --repeats"
    status, out, _ = run(f"{command} 3")
    assert status == 0 and f"{jg.load_study('a/max-d1').slope:.2f} [" in out.splitlines()[3]
    assert matplotlib.image.imread("a/convergence.png").std() > 0
    assert not list(tmp_path.rglob("*.tmp"))
    with store.claim(tmp_path / "a", store.read_manifest(tmp_path / "a")):
        status, _, err = run(f"{command} 4")
    assert status == 1 and "another run is writing to a/manifest.json;" in err
    first = (tmp_path / "a/results.csv").read_text().splitlines()
    assert run(f"{command} 4")[0] == 0
    second = (tmp_path / "a/results.csv").read_text().splitlines()
    assert (len(first), len(second)) == (13, 17) and set(first) < set(second)
    conv = [float(row["mae"]) for row in csv.DictReader(second) if row["aggregation"] == "conv"]
    np.testing.assert_array_equal(conv, jg.load_study("a/conv-d1").mae.ravel())
    status, _, err = run(f"{command} 4 --seed 1")
    assert status == 1 and "seed was 0, and is now 1" in err
    assert (tmp_path / "a/results.csv").read_text().splitlines() == second
    assert run("study --out a --aggregations conv --dims 1 --depth 1 --sizes 32 --repeats 2")[0] == 0
    third = (tmp_path / "a/results.csv").read_text().splitlines()
    assert len(third) == 19 and set(second) < set(third)


@pytest.mark.slow
def test_study_accepts_what_train_wrote(run):
    status, out, _ = run("train --out w --dim 1 --size 40 --depth 1 --scale 0.3 --steps 600 --learning-rate 0.05")
    assert status == 0 and float(out.split(" after")[0].split()[-1]) < 0.2
    status, out, _ = run("study --out a --weights w --sizes 32 512 --repeats 60")
    assert status == 0 and float(out.splitlines()[2].split()[2]) == pytest.approx(-0.5, abs=0.1)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("study --sizes 1 8", "sizes must be at least 2"),
        ("study --dims 0", "--dims must be from 1"),
        ("study --scale -1", "--scale must be from 1e-15 to 1e+15, got -1"),
        ("study --repeats 0", "--repeats must be at least 1"),
        ("study --weights nowhere", "must be a folder that `jgnnlimit train` wrote"),
        ("train --steps 0", "--steps must be from 1 to 10000000, got 0"),
        ("study --repeats 1000000000", "--repeats must be at most"),
        ("study --scale 1e200", "--scale must be from"),
        ("train --scale 1e-200", "--scale must be from"),
        ("train --size 1000000000", "--size must be from 2 to 1048576"),
        ("train --dim 0", "--dim must be from 1"),
    ],
)
def test_bad_flags_give_one_line_and_write_nothing(run, tmp_path, command, cause):
    status, _, err = run(f"{command} --out a")
    assert status != 0 and cause in err and len(err.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flags", ["--aggregations sum", "--repeats many", "--colour"])
def test_flags_that_do_not_parse_are_named(run, capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        run(f"study --out a {flags}")
    assert flags.split()[-1] in capsys.readouterr().err


def test_help_gives_each_flag_one_default(capsys):
    with pytest.raises(SystemExit):
        main(["study", "--help"])
    text = " ".join(capsys.readouterr().out.replace("│", " ").split())
    assert "None" not in text and "Layers in a network. (default: 3)" in text


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_run_that_diverges_names_a_flag_and_can_be_corrected(run):
    command = "train --out w --dim 1 --size 4 --depth 1 --width 1 --steps 3 --learning-rate"
    status, _, err = run(f"{command} 1e300")
    assert status == 1 and "not finite at step 0; lower --learning-rate" in err and "`net`" not in err
    assert run(f"{command} 0.01")[0] == 0
    status, _, err = run("study --out w")
    assert status == 1 and "command was train" in err


def test_version(capsys):
    assert main(["--version"]) == 0 and capsys.readouterr().out == f"jgnnlimit {jg.__version__}\n"
