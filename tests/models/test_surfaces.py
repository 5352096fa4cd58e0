"""A Surface is uniform by area, and refuses a mesh that is not one."""

import jax
import numpy as np
import pytest
from scipy import stats

import jgnnlimit as jg

pytestmark = pytest.mark.usefixtures("quick_compilation")

# The unit square as a fan of four unequal triangles.
VERTICES = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0.9, 0.02]])
FACES = np.array([[0, 1, 4], [1, 2, 4], [4, 2, 3], [3, 4, 0]])


@pytest.mark.parametrize("through_the_square", [False, True])
def test_samples_are_uniform_by_area_and_skip_faces_without_one(through_the_square):
    on_a_line = [[3.1, 3.3], [3.2, 3.6], [3.4, 4.2]]  # Rounding gives these three a trace of area.
    surface = jg.Surface(np.vstack([VERTICES, on_a_line]), np.vstack([[5, 6, 7], FACES, [5, 5, 7]]))
    assert len(surface.faces) == 4
    distribution = jg.PushForward(surface, lambda x: x) if through_the_square else surface
    points = np.asarray(distribution.sample(jax.random.key(0), 40_000))
    counts = np.histogram2d(*points.T, bins=10, range=[[0, 1], [0, 1]])[0]
    assert counts.sum() == 40_000 and stats.chisquare(counts.ravel()).pvalue > 1e-3


@pytest.mark.parametrize(
    ("vertices", "faces", "message"),
    [
        (VERTICES, FACES + 1, "indices from 0 to 4"),
        (VERTICES, FACES - 1, "indices from 0 to 4"),
        (VERTICES, FACES * 1.0, "integer indices"),
        (VERTICES, [[0, 1, 2, 3]], r"shape \(faces, 3\)"),
        (VERTICES.T, FACES, r"shape \(vertices, 3\)"),
        (np.where(VERTICES == 0.9, np.nan, VERTICES), FACES, "row 4 holds NaN"),
        (VERTICES * [1, 0], FACES, "no area"),
    ],
)
def test_a_bad_mesh_is_refused(vertices, faces, message):
    with pytest.raises(ValueError, match=message):
        jg.Surface(vertices, faces)


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_mesh_at_map_coordinates_keeps_its_small_faces(dtype):
    vertices = (np.array([[0, 0], [1, 0], [0, 1], [100, 0], [0, 100]]) + [400_000, 5_400_000]).astype(dtype)
    surface = jg.Surface(vertices, [[0, 1, 2], [1, 3, 4]])
    np.testing.assert_allclose(np.sort(surface.areas()), [0.5, 4950])
    with pytest.raises(ValueError, match="rounded to 0.5.*subtract the mean"):
        jg.RandomGraphModel(jg.GaussianKernel(2.0), surface)


@pytest.mark.usefixtures("float32")
def test_a_mesh_that_float32_distorts_is_refused():
    # The two patches are so far apart that the rounding is small next to the whole mesh.
    with pytest.raises(ValueError, match="float32.*subtract the mean"):
        jg.Surface(np.vstack([VERTICES, 0.7 * VERTICES + 5_400_000]), np.vstack([FACES, FACES + 5]))
