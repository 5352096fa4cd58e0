"""The graphs of `point_cloud`, against all pairwise distances."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import jgnnlimit as jg
from jgnnlimit._models.neighbor_search import PairChance

pytestmark = pytest.mark.usefixtures("quick_compilation")
N, KEY = 101, jax.random.key(0)


def adjacency(graph):
    return graph.to_scipy().toarray()


def distances(graph):
    return cdist(graph.latents, graph.latents) + np.diag(np.full(graph.size, np.inf))


@pytest.mark.parametrize(
    ("choice", "k"),
    [({"neighbors": 7}, 7), ({"share": 0.068}, 7), ({"neighbors": 500}, N - 1), ({"share": 0.001}, 0)],
)
def test_each_node_hears_its_nearest(choice, k):
    graph = jg.point_cloud(jg.Uniform(2), **choice).sample(KEY, N)
    np.testing.assert_array_equal(adjacency(graph), distances(graph).argsort(1).argsort(1) < k)
    np.testing.assert_allclose(jg.SumConv(jnp.ones_like)(graph, graph.latents), k)


@pytest.mark.parametrize(("radius", "self_loops"), [(0.2, False), (0.2, True), (1e-9, False), (5.0, False)])
def test_each_node_hears_those_within_the_radius(radius, self_loops):
    graph = jg.point_cloud(jg.Uniform(2), radius=radius, self_loops=self_loops).sample(KEY, N)
    np.testing.assert_array_equal(adjacency(graph), (distances(graph) <= radius) + self_loops * np.eye(N))


def test_a_node_among_equal_points_does_not_hear_itself():
    matrix = adjacency(jg.point_cloud(jg.Discrete([[0.0], [1.0]]), neighbors=3).sample(KEY, N))
    assert (matrix.sum(1) == 3).all() and not matrix.diagonal().any()


@pytest.mark.parametrize("choice", [{"radius": 0.2}, {"neighbors": 7}])
def test_jit_and_vmap_draw_the_same_clouds(choice):
    model, keys = jg.point_cloud(jg.Uniform(2), **choice), jax.random.split(KEY, 2)
    batch = jax.jit(jax.vmap(lambda key: model.sample(key, N)))(keys)
    second = jax.tree.map(lambda leaf: leaf[1], batch)
    np.testing.assert_array_equal(adjacency(second), adjacency(model.sample(keys[1], N)))


def test_too_many_edges_give_nan_under_jit_and_more_room_outside():
    model = jg.point_cloud(jg.Uniform(2), radius=5.0).with_fields(_chance=PairChance(0.2, 0.0, 1 << 14))
    assert np.isnan(jax.jit(lambda key: model.sample(key, N).weights)(KEY)).all()
    np.testing.assert_array_equal(adjacency(model.sample(KEY, N)), 1 - np.eye(N))


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({}, "exactly one .* got none"),
        ({"radius": 0.1, "neighbors": 3}, "got radius and neighbors"),
        ({"radius": -1.0}, "radius must be positive"),
        ({"share": 20}, "share must lie strictly between"),
        ({"neighbors": 0}, "neighbors must be at least 1"),
        ({"share": 0.5}, r"past the limit of 2\^28"),
    ],
)
def test_bad_choices_are_refused(choice, message):
    with pytest.raises(ValueError, match=message):
        jg.point_cloud(jg.Uniform(2), **choice).sample(KEY, 10**6)


@pytest.mark.parametrize("cap", [1, 8, 500])
def test_a_cap_keeps_the_first_points_of_each_ball(cap):
    graph = jg.point_cloud(jg.Uniform(2), radius=0.2, max_neighbors=cap).sample(KEY, N)
    within = distances(graph) <= 0.2
    np.testing.assert_array_equal(adjacency(graph), within & (within.cumsum(1) <= cap))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The mean degree")
def test_a_study_shows_the_cost_of_a_cap_and_no_size_is_advised(tmp_path):
    def limit(cap):
        return jg.limit(jg.Conv(lambda z: z), jg.point_cloud(jg.Uniform(1), radius=2, max_neighbors=cap), lambda x: x)

    # Nearly all nodes hear the same 4 uniform points, whose mean has the variance 1 / 48 at every size.
    study = jg.convergence_study(limit(4), KEY, sizes=[200], repeats=200)
    assert (study.rms**2).mean() == pytest.approx(1 / 48, rel=0.3)
    for method in "prediction", "simulation":
        with pytest.raises(ValueError, match="max_neighbors="):
            jg.theory.required_size(limit(4), 0.1, method=method)
    with pytest.raises(ValueError, match="max_neighbors="):
        jg.theory.predict_mae(limit(4), KEY, 100)
    with pytest.raises(ValueError, match="does not go with share="):
        jg.point_cloud(jg.Uniform(1), share=0.5, max_neighbors=4)
    jg.convergence_study(limit(4), KEY, sizes=[3], repeats=1, path=tmp_path)
    with pytest.raises(ValueError, match="model's arrays differ"):
        jg.convergence_study(limit(5), KEY, sizes=[3], repeats=1, path=tmp_path)
