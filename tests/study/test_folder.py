"""A study's folder resumes, extends and survives other programs."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import saved_studies
from support import DATA, conv_limit, graph_of, identity

import jgnnlimit as jg
from jgnnlimit._study import cells
from jgnnlimit._study.csv_file import CSVFile
from jgnnlimit._study.store import MetricRow, Row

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
    np.testing.assert_array_equal(jg.load_study(tmp_path).table()["mae"], [*study.mae[0, :10], *study.mae[1, :5]])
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
    for content in (text + "\n").replace("\n", "\r\n"), text.rstrip():
        (folder / "results.csv").write_bytes(content.encode("utf-8-sig"))
        np.testing.assert_array_equal(jg.load_study(folder).mae, jg.load_study(SAMPLE).mae)
    number = text.splitlines()[1].split(",")[2]
    for content, cause in [
        (text.replace(",", ";").encode(), "comma-separated header .* starts with 'n;repeat;"),
        (text.replace("rms", "RMS").encode(), "the column 'rms' once"),
        (text.replace("check", "check,mae").encode(), "the column 'mae' once"),
        (text.replace(number, "n/a").encode(), "line 2: the column 'mae' cannot hold 'n/a'"),
        (text.replace("64,", "1.000,").encode(), "line 5: the column 'n' cannot hold '1.000'"),
        (text.replace("64,2,", "64,-1,").encode(), "repeat -1, which no study draws"),
        (text.replace(number, number.replace(".", ",")).encode(), "line 2: it has more cells"),
        (text.replace("1641862154", '"a note').encode(), "unexpected end of data"),
        (text.replace(",check", "")[: text.index(",1641862154") - 6].encode(), "last number may be cut short"),
        (f"My results\n{text}".encode(), "must start with a comma-separated header"),
        (text.encode("utf-16"), "not UTF-8"),
    ]:
        (folder / "results.csv").write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            jg.load_study(folder)
    (folder / "manifest.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(ValueError, match="format 3.*upgrade"):
        jg.load_study(folder)


def test_a_row_of_totals_is_no_graph(tmp_path):
    folder = shutil.copytree(DATA / "study-2", tmp_path / "copy")
    with (folder / "results.csv").open("a") as file:
        file.write("96,2,0.15,0.1,,0,,0,4\n")
    with pytest.raises(ValueError, match="line 6: .* totals"):
        jg.load_study(folder)


def test_lines_from_another_study_are_refused(lim, tmp_path):
    for name, key in ("ours", KEY), ("theirs", jax.random.key(4)):
        jg.convergence_study(lim, key, sizes=[64], repeats=3, path=tmp_path / name)
    ours, theirs = ((tmp_path / name / "results.csv").read_text().splitlines() for name in ("ours", "theirs"))
    (tmp_path / "ours" / "results.csv").write_text("\n".join([*ours, ours[1], theirs[2], ""]))
    with pytest.raises(ValueError, match="line 6: an earlier line has other values for n = 64, repeat 1"):
        jg.load_study(tmp_path / "ours")


def test_a_table_from_pandas_opens_and_keeps_its_columns(lim, study, tmp_path):
    pandas, path = pytest.importorskip("pandas"), tmp_path / "results.csv"
    jg.convergence_study(lim, KEY, sizes=[64], repeats=3, path=tmp_path)
    pandas.read_csv(path).assign(note=["a", 'b, "c"\nd', "e"]).to_csv(path)
    np.testing.assert_allclose(jg.load_study(tmp_path).mae, study.mae[1:2, :3], rtol=1e-10)
    jg.convergence_study(lim, KEY, sizes=[64, 16], repeats=12, path=tmp_path)
    np.testing.assert_allclose(jg.load_study(tmp_path).mae, study.mae[:2, :12], rtol=1e-10)
    table = pandas.read_csv(path)
    assert table.note.dropna().to_dict() == {0: "a", 1: 'b, "c"\nd', 2: "e"}
    assert table.n.tolist() == [64] * 12 + [16] * 12


@pytest.mark.parametrize(
    "rows",
    [
        [Row(2, k, 1 / (k + 3), 0.5, 0.25, 0.1, 0.1, -12) for k in range(3)],
        [MetricRow("a, b", 2, k, 1e-5 / (k + 3)) for k in range(3)],
    ],
    ids=["results", "metrics"],
)
def test_a_kill_at_any_byte_keeps_all_whole_rows(tmp_path, rows):
    path, kind = tmp_path / "results.csv", type(rows[0])
    CSVFile(path, kind).add(rows[:1])
    inode = path.stat().st_ino
    CSVFile(path, kind).add(rows[1:])
    whole = path.read_bytes()
    assert path.stat().st_ino == inode  # The file was appended to, not written again.
    for length in range(whole.index(b"\n") + 1, len(whole)):
        path.write_bytes(whole[:length])
        kept = len((table := CSVFile(path, kind)).rows)
        assert list(table.rows.values()) == rows[:kept] and kept >= whole[: length + 1].count(b"\n") - 1
        table.add(rows[kept:])
        assert list(CSVFile(path, kind).rows.values()) == rows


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
def test_a_study_of_format_1_with_searched_maxima_extends(tmp_path):
    folder = shutil.copytree(DATA / "study-1-max", tmp_path / "study")
    model = jg.RandomGraphModel(jg.LaplaceKernel(), jg.Uniform(3))
    lim = jg.limit(jg.MaxConv(lambda z: jnp.sin(3 * z[:1] - 2 * z[1:2])), model, identity, resolution=-2)
    study = jg.convergence_study(lim, KEY, sizes=[16], repeats=7, path=folder, refinements=0)
    np.testing.assert_array_equal(study.mae[:, :2], jg.load_study(DATA / "study-1-max").mae)


def rare_block(inner=0.1, mass=1e-4, kernel=None, signal=lambda x: 1 + x):
    model = jg.block_model([[0.5, 0.0], [0.0, inner]], [1 - mass, mass])
    return jg.limit(jg.Conv(identity), model if kernel is None else model.replace(kernel=kernel), signal)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda value: rare_block(inner=value), "model's arrays"),
        (lambda value: rare_block(mass=value * 1e-3), "model's arrays"),
        (lambda value: rare_block(mass=5e-4, signal=lambda x: 1 + value * x), "kernel's values"),
        (lambda value: rare_block(mass=5e-4, kernel=lambda x, y: 0.1 + value * x[0] * y[0]), "kernel's values"),
    ],
    ids=["weight", "mass", "signal", "kernel"],
)
def test_a_change_in_a_rare_block_is_refused(tmp_path, build, cause):
    options = {"sizes": [16], "repeats": 1, "path": tmp_path}
    jg.convergence_study(build(0.1), KEY, **options)
    with pytest.raises(ValueError, match=f"{cause} differ"):
        jg.convergence_study(build(0.8), KEY, **options)


def test_rounding_that_differs_between_machines_is_no_other_set_up(tmp_path):
    for repeats, rounding in (1, 1), (2, 1 - 3e-7):
        model = jg.block_model(rounding * np.array([[0.8, 0.1], [0.1, 0.5]]), edges=jg.Bernoulli(0.9 * rounding))
        lim = jg.limit(jg.Conv(jnp.cos), model, identity)
        jg.convergence_study(lim, KEY, sizes=[64], repeats=repeats, path=tmp_path)
    assert jg.load_study(tmp_path).mae.shape == (1, 2)


@pytest.mark.parametrize("folder", sorted(DATA.glob("study-*/")), ids=lambda folder: folder.name)
def test_every_sample_opens_whole(folder):
    saved = np.genfromtxt(folder / "results.csv", delimiter=",", names=True)
    table = jg.load_study(folder).table()
    for column in "n", "repeat", "mae", "rms", "pooled":
        np.testing.assert_array_equal(table[column], saved[column])


def test_an_uneven_study_uses_the_graphs_that_it_holds():
    study = jg.load_study(DATA / "study-1-weighted")  # Three graphs of 16 nodes, and two of 32.
    means = study.mae[0].mean(), study.mae[1, :2].mean()
    assert np.isnan(study.mae[1, 2]) and np.isfinite([*study.slope_interval, *study.limit_errors]).all()
    assert study.slope == pytest.approx(np.log2(means[1] / means[0]))
    assert "over 2 to 3 graphs" in repr(study) and "nan" not in repr(study) and "not finite" not in repr(study)
    np.testing.assert_allclose(study.plot().lines[0].get_ydata(), means)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "build", "options"),
    [
        ("study-1-weighted", saved_studies.weighted, {"refinements": 0, "readout": "mean"}),
        ("study-1-blocks", saved_studies.blocks, {"metrics": {"again": jg.mae}}),
        ("study-2", saved_studies.blocks, {"metrics": {"again": jg.mae}}),
    ],
)
def test_saved_studies_of_weighted_models_go_on(tmp_path, name, build, options):
    folder, options = shutil.copytree(DATA / name, tmp_path / "study"), options | {"sizes": [16, 32], "repeats": 4}
    jg.convergence_study(build(), KEY, path=folder, **options)
    extended, fresh = jg.load_study(folder), jg.convergence_study(build(), KEY, **options)
    np.testing.assert_allclose(extended.mae, fresh.mae, rtol=0, atol=3 * extended.limit_errors.max())
    np.testing.assert_array_equal(extended.mae[:, :2], jg.load_study(DATA / name).mae[:, :2])
    assert json.loads((folder / "manifest.json").read_text())["format"] == 2


@pytest.mark.parametrize(("name", "graphs"), [("bernoulli", "Bernoulli graphs"), ("subgraph", "subgraphs")])
def test_a_study_whose_graphs_are_no_longer_drawn_says_so(tmp_path, name, graphs):
    folder = shutil.copytree(DATA / f"study-1-{name}", tmp_path / "study")
    with pytest.raises(ValueError, match=f"cannot be extended.*drew other {graphs}.*load_study"):
        jg.convergence_study(getattr(saved_studies, name)(), KEY, sizes=[16], repeats=3, path=folder)
    assert contents(folder) == contents(DATA / f"study-1-{name}")
