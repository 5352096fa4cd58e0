"""A user's own metrics, and their file."""

import shutil

import jax
import numpy as np
import pandas
import pytest
from support import DATA, gaussian_model, identity, make_net

import jgnnlimit as jg

KEY = jax.random.key(3)
METRICS = {"=nodes, all": lambda lim, graph: graph.size, "again": jg.mae}
pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.fixture(scope="module")
def lim():
    return jg.limit(make_net(["conv"], 2), gaussian_model(2), identity, resolution=-2)


@pytest.mark.slow
def test_metrics_see_whole_graphs_and_extend_a_study_of_format_1(lim, tmp_path):
    folder = shutil.copytree(DATA / "study-1", tmp_path / "study")
    study = jg.convergence_study(lim, KEY, sizes=[16, 64], repeats=4, path=folder, metrics=METRICS)
    np.testing.assert_allclose(study.metrics["again"], study.mae, rtol=1e-5)
    table = pandas.DataFrame(jg.load_study(folder).table())
    assert (table["=nodes, all"] == table.n).all() and table.repeat.tolist() == [0, 1, 2, 3] * 2
    np.testing.assert_array_equal(table.mae, study.mae.ravel())
    assert pandas.read_csv(folder / "metrics.csv").metric[0] == "'=nodes, all"
    with pytest.raises(ValueError, match="another metric named 'again'"):
        jg.convergence_study(lim, KEY, sizes=[16], repeats=4, path=folder, metrics={"again": jg.pooled_error})
    ax = jg.plot_studies({"a": study, "$b": study}, metric="=nodes, all")
    assert ax.get_legend_handles_labels()[1] == ["a", r"\$b"] and ax.lines[0].get_ydata().tolist() == [16, 64]


def test_metrics_of_another_set_up_are_not_adopted(lim, tmp_path):
    folder = shutil.copytree(DATA / "study-1-blocks", tmp_path / "study")
    for name, message in ("results.csv", "another set-up"), ("manifest.json", "metrics.csv but no manifest"):
        (folder / name).unlink()
        with pytest.raises(ValueError, match=message):
            jg.convergence_study(lim, KEY, sizes=[16], repeats=2, path=folder)


def test_saved_metrics_open_without_a_number_that_was_cut_short(tmp_path):
    folder = shutil.copytree(DATA / "study-1-metrics", tmp_path / "study")
    saved = jg.load_study(folder)
    assert saved.metrics["=nodes, all"].tolist() == [[16] * 2, [64] * 2] and (saved.mean_degrees > 1).all()
    text = (folder / "metrics.csv").read_text()
    pandas.read_csv(folder / "metrics.csv").to_csv(folder / "metrics.csv")
    np.testing.assert_allclose(jg.load_study(folder).metrics["again"], saved.metrics["again"], rtol=1e-12)
    (folder / "metrics.csv").write_text(text[:-15])
    assert np.isnan(jg.load_study(folder).metrics["again"]).sum() == 1


def test_columns_added_to_metrics_stay_with_their_rows(lim, tmp_path):
    folder = tmp_path / "study"
    jg.convergence_study(lim, KEY, sizes=[16, 64], repeats=2, path=folder, metrics=METRICS)
    before = pandas.read_csv(folder / "metrics.csv")
    before["note"] = [f'row {k}, "seen"' for k in range(8)]
    before.iloc[::-1, ::-1].to_csv(folder / "metrics.csv")
    metrics = METRICS | {"zero": lambda lim, graph: -0.0}
    study = jg.convergence_study(lim, KEY, sizes=[16, 64], repeats=3, path=folder, metrics=metrics)
    after = pandas.read_csv(folder / "metrics.csv")
    kept = after.dropna().sort_values("Unnamed: 0", ignore_index=True)
    pandas.testing.assert_frame_equal(kept[before.columns], before)
    assert len(after) == 18
    (folder / "metrics.csv").write_text((folder / "metrics.csv").read_text().replace("-0.0", "0"))
    np.testing.assert_equal(jg.load_study(folder).metrics, study.metrics)


def edited_metrics(tmp_path, edit):
    folder = shutil.copytree(DATA / "study-1-metrics", tmp_path / "study")
    (folder / "metrics.csv").write_bytes(edit((folder / "metrics.csv").read_text()).encode())
    return jg.load_study(folder).metrics


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: "\ufeff\r\n" + text.replace("\n", "\r\n,,,,\r\n"),
        lambda text: text.replace("again,", " again , ").replace("nodes, all", "nodes,\u00a0all", 1),
        lambda text: text.replace(",16,", ",16.0,").rstrip(),
        lambda text: text.replace("check", "check,note"),
        lambda text: text + text.splitlines(keepends=True)[2],
    ],
    ids=["blank rows", "spaces", "floats", "short rows", "a copied row"],
)
def test_metrics_survive_other_programs(tmp_path, edit):
    np.testing.assert_equal(edited_metrics(tmp_path, edit), jg.load_study(DATA / "study-1-metrics").metrics)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (",", ";", "comma-separated header .* starts with 'metric;n;"),
        ("check", "check,value", "'value' once"),
        ("again,64,1", ",64,1", "line 9: the column 'metric' cannot hold ''"),
        ("again,16,1", "again,inf,1", "line 5: the column 'n' cannot hold 'inf'"),
        ('"\'=nodes, all"', "again", "line 3: an earlier line has other values for n = 16, repeat 0"),
    ],
)
def test_damaged_metrics_are_refused(tmp_path, old, new, cause):
    with pytest.raises(ValueError, match=cause):
        edited_metrics(tmp_path, lambda text: text.replace(old, new))


@pytest.mark.parametrize(
    ("metrics", "cause"),
    [
        ({"mae": jg.mae}, "no column"),
        ({"x ": jg.mae}, "single spaces"),
        ([jg.mae], "must map names"),
        ({"x": lambda lim, graph: graph.latents}, "one number"),
    ],
)
def test_a_wrong_metric_is_named(lim, metrics, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        jg.convergence_study(lim, KEY, sizes=[16], repeats=1, metrics=metrics)
