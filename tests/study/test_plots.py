"""The pictures of a study and of a limit."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from support import DATA, conv_limit, gaussian_model, identity, make_net

import jgnnlimit as jg

KEY = jax.random.key(3)
SIZES = [16, 64, 256]
pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.parametrize("dim", [1, 2])
def test_the_picture_of_a_limit_marks_the_worst_node(dim):
    lim = jg.limit(make_net(["conv"], dim), gaussian_model(dim), identity, resolution=-2)
    graph = lim.model.sample(KEY, 16)
    errors = np.asarray(lim.net(graph, graph.latents) - lim(graph.latents))[:, 1]
    panel = jg.plot_limit(lim, graph, channel=1).axes[1]
    np.testing.assert_allclose(panel.collections[0].get_array(), errors)
    assert panel.collections[1].get_offsets()[0, 0] == graph.latents[np.abs(errors).argmax(), 0]
    assert panel.get_xlim() == panel.figure.axes[0].get_xlim()


@pytest.mark.parametrize(
    ("sizes", "labels"),
    [
        ([32, 512], ["50", "100", "200", "500"]),
        ([4096, 64], ["100", "300", "1000", "3000"]),
        ([200, 400], ["200", "300", "400"]),
        ([64, 1 << 15], ["$10^{2}$", "$10^{3}$", "$10^{4}$"]),
    ],
)
def test_sizes_can_be_read_off_a_plot(sizes, labels):
    study = dataclasses.replace(jg.load_study(DATA / "study-1"), sizes=np.array(sizes))
    ax = study.plot(Figure().subplots(), bound=[1 / n for n in sizes])
    ax.figure.draw_without_rendering()
    low, high = ax.get_xlim()
    ticks = sorted((*text.get_position(), text.get_text()) for text in ax.get_xticklabels(which="both"))
    assert [text for x, _, text in ticks if text and low <= x <= high] == labels
    means = dict(zip(sizes, study.mae.mean(1), strict=True))
    assert ax.lines[0].get_xydata().tolist() == [[n, means[n]] for n in sorted(sizes)]
    assert ax.lines[-2].get_xydata().tolist() == [[n, 1 / n] for n in sorted(sizes)]


@pytest.fixture(scope="module")
def lim():
    return conv_limit()


@pytest.fixture(scope="module")
def study(lim):
    return jg.convergence_study(lim, KEY, sizes=SIZES, repeats=60)


def test_plot_shows_the_data_and_keeps_labels_as_text(study):
    figure = Figure()
    ax = study.plot(figure.subplots(), label=r"_costs $5 or $\bad", bound=[3, 2, 1], predicted=jnp.ones((3, 9)))
    figure.draw_without_rendering()
    drawn = [np.asarray(line.get_ydata()) for line in ax.lines if len(line.get_ydata()) == 3]
    for values in study.mae.mean(1), study.mae.mean(1).prod() ** (1 / 3) * np.array([2, 1, 0.5]), [3, 2, 1], [1, 1, 1]:
        assert any(np.allclose(line, values) for line in drawn)
    assert "costs" in ax.get_legend().get_texts()[0].get_text()


def test_a_list_of_studies_is_one_curve_in_a_band_that_holds_them_all():
    study = jg.load_study(DATA / "study-1")
    tripled = dataclasses.replace(study, sizes=study.sizes[::-1], mae=3 * study.mae[::-1])
    ax, means = jg.plot_studies({"seeds": [study, tripled]}, Figure().subplots()), study.mae.mean(1)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), 2 * means)
    np.testing.assert_allclose(
        np.unique(ax.collections[0].get_paths()[0].vertices[:, 1]), np.unique([means, 3 * means])
    )
    for unfit in [], [study, dataclasses.replace(study, sizes=study.sizes + 1)]:
        with pytest.raises(ValueError, match="same sizes"):
            jg.plot_studies({"seeds": unfit}, ax)
