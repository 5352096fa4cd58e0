"""A study's folder resumes, extends and survives other programs."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import DATA, conv_limit, graph_of, identity

import jgnnlimit as jg
from jgnnlimit._study import cells
from jgnnlimit._study.checked_csv import CheckedCSV
from jgnnlimit._study.store import Row

KEY = jax.random.key(3)
SIZES = [16, 64, 256]
SAMPLE = DATA / "study-1"
pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.fixture(scope="module")
def lim():
    return conv_limit()


@pytest.fixture(scope="module")
def study(lim):
    return jg.convergence_study(lim, KEY, sizes=SIZES, repeats=60)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.slow
def test_an_interrupted_study_resumes_and_extends(lim, study, tmp_path, monkeypatch):
    calls, run_chunk = [], cells.run_chunk

    def counted(lim, key, n, batches):
        calls.append((n, batches[0, 0]))
        if calls == [(256, 0), (16, 0), (16, 5), (64, 0), (64, 5)]:
            raise KeyboardInterrupt
        return run_chunk(lim, key, n, batches)

    monkeypatch.setattr(cells, "run_chunk", counted)
    with pytest.raises(KeyboardInterrupt):
        jg.convergence_study(lim, KEY, sizes=[16, 64], repeats=10, path=tmp_path)
    with pytest.warns(UserWarning, match="5 graphs are left out"):
        np.testing.assert_array_equal(jg.load_study(tmp_path).mae, study.mae[:2, :5])
    del calls[:]
    jg.convergence_study(lim, KEY, sizes=[16, 64], repeats=10, path=tmp_path)
    assert {n for n, _ in calls} == {256, 64}  # A graph of 256 nodes identifies the set-up.
    jg.convergence_study(lim, KEY, sizes=SIZES, repeats=12, path=tmp_path)
    np.testing.assert_array_equal(jg.load_study(tmp_path).mae, study.mae[:, :12])


def test_another_set_up_is_refused_and_untouched(lim, tmp_path):
    options = {"sizes": [16], "repeats": 2, "path": tmp_path}
    jg.convergence_study(lim, KEY, **options)
    before = contents(tmp_path)
    for other, key, cause in [
        (lim, jax.random.key(4), "key was"),
        (conv_limit(seed=1), KEY, "weights differ"),
        (conv_limit(signal=lambda x: 1.01 * x), KEY, "outputs differ"),
    ]:
        with pytest.raises(ValueError, match=f"another set-up.*{cause}"):
            jg.convergence_study(other, key, **options)
    assert contents(tmp_path) == before


def test_format_1_opens_and_extends(lim, tmp_path):
    # A seed's weights differ by a rounding between JAX releases, so the sample's own are kept.
    net = jg.load_weights(lim.net, SAMPLE.with_name("study-1-weights.msgpack"))
    again = jg.convergence_study(jg.limit(net, lim.model, identity, resolution=-2), KEY, sizes=SIZES[:2], repeats=3)
    saved = jg.load_study(SAMPLE)
    np.testing.assert_allclose(saved.mae, again.mae, rtol=1e-9)
    folder = shutil.copytree(SAMPLE, tmp_path / "copy")
    extended = jg.convergence_study(lim, KEY, sizes=SIZES, repeats=4, path=folder)
    np.testing.assert_array_equal(extended.mae[:2, :3], saved.mae)


def test_files_saved_by_other_programs(tmp_path):
    folder, text = shutil.copytree(SAMPLE, tmp_path / "copy"), (SAMPLE / "results.csv").read_text()
    (folder / "results.csv").write_bytes((text + "\n").replace("\n", "\r\n").encode("utf-8-sig"))
    np.testing.assert_array_equal(jg.load_study(folder).mae, jg.load_study(SAMPLE).mae)
    number = text.splitlines()[1].split(",")[2]
    for content, cause in [
        (text.replace(number, f"{float(number):.4f}").encode(), "line 2, was edited or rounded"),
        (text.replace(",", ";").encode(), "separated by semicolons; save it with commas"),
        (text.replace(",", "\t").encode(), "separated by tabs"),
        (text.replace("rms", "RMS").encode(), "no column 'rms'; restore"),
        (text.replace("check", "check,mae").encode(), "column 'mae' twice"),
        (text.replace(number, "n/a").encode(), "line 2, has 'n/a' in the column 'mae'"),
        (text.replace(number, number.replace(".", ",")).encode(), "line 2, has 10 cells"),
        (f"My results\n{text}".encode(), "must start with the header"),
        (text.encode("utf-16"), "not UTF-8"),
    ]:
        (folder / "results.csv").write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            jg.load_study(folder)
    (folder / "manifest.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="format 2.*upgrade"):
        jg.load_study(folder)


def test_lines_from_another_study_are_refused(lim, tmp_path):
    for name, key in ("ours", KEY), ("theirs", jax.random.key(4)):
        jg.convergence_study(lim, key, sizes=[64], repeats=3, path=tmp_path / name)
    ours, theirs = ((tmp_path / name / "results.csv").read_text().splitlines() for name in ("ours", "theirs"))
    (tmp_path / "ours" / "results.csv").write_text("\n".join([*ours, ours[1], theirs[2], ""]))
    with pytest.raises(ValueError, match="line 6, gives the errors a second value for n = 64, repeat 1"):
        jg.load_study(tmp_path / "ours")


def test_a_table_from_pandas_opens_and_keeps_its_columns(lim, study, tmp_path):
    pandas, path = pytest.importorskip("pandas"), tmp_path / "results.csv"
    jg.convergence_study(lim, KEY, sizes=[64], repeats=3, path=tmp_path)
    pandas.read_csv(path).assign(note=["a", 'b, "c"\nd', "e"]).to_csv(path)
    np.testing.assert_allclose(jg.load_study(tmp_path).mae, study.mae[1:2, :3], rtol=1e-10)
    jg.convergence_study(lim, KEY, sizes=[64, 16], repeats=12, path=tmp_path)
    np.testing.assert_allclose(jg.load_study(tmp_path).mae, study.mae[:2, :12], rtol=1e-10)
    table = pandas.read_csv(path)
    assert table.note.dropna().to_dict() == {12: "a", 13: 'b, "c"\nd', 14: "e"}
    assert table.n.tolist() == [16] * 12 + [64] * 12


def test_a_change_in_the_last_digits_is_no_edit(tmp_path):
    path, value = tmp_path / "results.csv", 0.0001234567895000001  # Just above a tie in the ninth digit.
    CheckedCSV(path, Row).add([Row(2, 0, value, 0.5, np.nan, 0.1, np.nan, 0)])
    path.write_text(path.read_text().replace(repr(value), "0.0001234567894999"))
    CheckedCSV(path, Row).add([Row(2, 1, 0.5, 0.5, np.nan, 0.1, np.nan, 0)])
    assert CheckedCSV(path, Row).rows[2, 0].mae == pytest.approx(value, rel=1e-10)


def test_cells_beyond_the_header_stay_with_their_row(tmp_path):
    path, rows = tmp_path / "results.csv", [Row(2, k, 0.5, 0.5, 0.25, 0.1, 0.1, 0) for k in range(2)]
    CheckedCSV(path, Row).add(rows[:1])
    path.write_text(path.read_text().rstrip() + ",an outlier?\n")
    CheckedCSV(path, Row).add(rows[1:])
    assert list(CheckedCSV(path, Row).rows.values()) == rows
    assert path.read_text().splitlines()[1].endswith(",an outlier?")


def test_a_kill_at_any_byte_keeps_all_whole_rows(tmp_path):
    path, rows = tmp_path / "results.csv", [Row(2, k, 1 / (k + 3), 0.5, 0.25, 0.1, 0.1, 0) for k in range(3)]
    table = CheckedCSV(path, Row)
    table.add(rows[:1])
    first, inode = path.read_bytes(), path.stat().st_ino
    table.add(rows[1:])
    whole = path.read_bytes()
    table.finish(sort=True)
    assert path.stat().st_ino == inode  # The file was appended to, not written again.
    for length in range(len(first), len(whole)):
        path.write_bytes(whole[:length])
        kept = len((table := CheckedCSV(path, Row)).rows)
        assert list(table.rows.values()) == rows[: whole[: length + 1].count(b"\n") - 1]
        table.add(rows[kept:])
        table.finish(sort=True)
        assert path.read_bytes().strip() == whole.strip()


def test_a_second_writer_is_refused_and_a_failed_start_blocks_nothing(lim, study, tmp_path, monkeypatch):
    options, run_chunk = {"sizes": [16], "repeats": 2, "path": tmp_path}, cells.run_chunk

    def start_another(lim, key, n, batches):
        return jg.convergence_study(lim, key, **options) if n == 16 else run_chunk(lim, key, n, batches)

    with monkeypatch.context() as patch, pytest.raises(BlockingIOError, match="another run is writing"):
        patch.setattr(cells, "run_chunk", start_another)
        jg.convergence_study(lim, jax.random.key(9), **options)
    jg.convergence_study(lim, KEY, **options)
    np.testing.assert_array_equal(jg.load_study(tmp_path).mae, study.mae[:1, :2])


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_a_key_keeps_its_implementation(lim, impl, tmp_path):
    key, options = jax.random.key(3, impl=impl), {"sizes": [256], "repeats": 2, "path": tmp_path}
    found = jg.convergence_study(lim, key, **options)
    graph = graph_of(lim.model, key, 256, 1)
    np.testing.assert_allclose(found.mae[0, 1], jg.mae(lim, graph), rtol=1e-9)
    assert json.loads((tmp_path / "manifest.json").read_text())["setup"]["key implementation"] == impl


@pytest.mark.slow
def test_a_released_study_of_searched_maxima_extends(tmp_path):
    folder = shutil.copytree(DATA / "study-1-max", tmp_path / "study")
    model = jg.RandomGraphModel(jg.LaplaceKernel(), jg.Uniform(3))
    lim = jg.limit(jg.MaxConv(lambda z: jnp.sin(3 * z[:1] - 2 * z[1:2])), model, identity, resolution=-2)
    study = jg.convergence_study(lim, KEY, sizes=[16], repeats=7, path=folder, refinements=0)
    np.testing.assert_array_equal(study.mae[:, :2], jg.load_study(DATA / "study-1-max").mae)
