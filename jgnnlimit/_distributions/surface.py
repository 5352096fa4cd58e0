"""The uniform distribution on a triangle mesh.

The faces are put in order along a space-filling curve, and each gets a strip of the unit square as wide as its share of
the area. Points that are evenly spread on the square, as Sobol points are, are then evenly spread on the surface.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike, Float, Int, PRNGKeyArray
from scipy.spatial import cKDTree

from jgnnlimit import _checks
from jgnnlimit._distributions.base import Continuous, Cube
from jgnnlimit._distributions.distributions import draw_labels

_NEARBY = 13  # In a regular mesh, a face touches twelve others.
_CURVE_BITS = 16  # The space-filling curve visits 2^16 cells along each axis.
_CENTRE = "subtract the mean of the vertices, or set JAX_ENABLE_X64=1 for float64"


class Surface(Continuous, Cube):
    """The distribution that is uniform by area on a triangle mesh. Faces without area are ignored.

    Args:
        vertices: Points of the plane or of space.
        faces: Three indices into `vertices` for each triangle. The mesh need not be closed or connected.

    Raises:
        ValueError: If an index is out of range, a vertex is not finite, no face has an area, or float32 would distort
            the faces.

    Examples:
        >>> square = jg.Surface([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]], [[0, 1, 2], [0, 2, 3]])
        >>> square.sample(jax.random.key(0), 100).shape
        (100, 3)
    """

    cube_dim = intrinsic_dim = 2
    extent = math.inf  # The map from the square jumps between faces, so no Gauss rule suits it.

    def __init__(self, vertices: Float[ArrayLike, "vertices dim"], faces: Int[ArrayLike, "faces 3"]) -> None:
        if not _checks.is_concrete(vertices, faces):
            raise TypeError("a Surface sorts its faces on the host, so build it outside jit, vmap and grad")
        with jax.core.eval_context():
            self.vertices = _checks.matrix(vertices, "vertices", "(vertices, 3)")
            self.dim = self.vertices.shape[1]
            if self.dim not in (2, 3):
                raise ValueError(f"vertices must have shape (vertices, 3) or (vertices, 2), got {self.vertices.shape}")
            faces, points = _checked_faces(faces, len(self.vertices)), np.asarray(self.vertices)
            _check_undistorted(np.asarray(vertices, float)[faces], points[faces])
            faces = faces[_has_area(points[faces])]
            if not len(faces):
                raise ValueError("the mesh has no area: the three corners of every face lie on a line")
            faces = faces[_along_curve(points[faces].mean(1))]
            self.faces = jnp.asarray(faces, "int32")
            # For the search for maxima: each used vertex as an index into `faces.ravel()`, and each face's neighbours.
            self.corners = jnp.asarray(np.sort(np.unique(faces, return_index=True)[1]), "int32")
            self.nearby = jnp.asarray(_nearby(points[faces].mean(1)), "int32")

    def check_resolves(self, scale: float | Array) -> None:
        """Refuse a kernel's scale that is close to the rounding of the points."""
        if not _checks.is_concrete(self.vertices, scale):
            return
        if (step := np.spacing(np.abs(np.asarray(self.vertices)).max())) > 0.01 * float(scale):
            raise ValueError(f"the mesh's points are rounded to {step:.2g}, too much for a scale of {scale}; {_CENTRE}")

    def analytic(self) -> bool:
        return False

    def place(self, unit: Array) -> Array:
        face, across = self.locate(unit)
        return self._on_faces(face, across, unit[:, 1])

    def density(self, unit: Array) -> Array:
        # This is 1, with the derivative that moving a vertex has on the mass of its faces.
        areas = self.areas()[self.locate(unit)[0]]
        return areas / lax.stop_gradient(areas)

    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n dim"]:
        # One float32 number has too few digits to pick both a face of a large mesh and a place in it.
        face_key, place_key = jax.random.split(key)
        areas = self.areas()
        face = draw_labels(face_key, areas / areas.sum(), n)
        return self._on_faces(face, *jax.random.uniform(place_key, (n, 2), self.vertices.dtype).T)

    def locate(self, unit: Array) -> tuple[Array, Array]:
        """The face in whose strip each point of the square lies, and how far across that strip."""
        areas = lax.stop_gradient(self.areas())
        ends, position = jnp.cumsum(areas), unit[:, 0] * areas.sum()
        face = jnp.minimum(jnp.searchsorted(ends, position), len(ends) - 1)
        return face, 1 - (ends[face] - position) / areas[face]

    def point_on(self, face: Array, weights: Array) -> Array:
        """The point of one face that has the barycentric coordinates `weights`."""
        # Staying a few roundings inside keeps a value that holds only on an edge out of an essential supremum.
        margin = 4 * jnp.finfo(weights.dtype).eps
        corners = self.vertices[self.faces[face]]
        inside = weights * (1 - 3 * margin) + margin
        return corners[0] + (inside[:, None] * (corners - corners[0])).sum(0)

    def _on_faces(self, face: Array, across: Array, along: Array) -> Array:
        """Map the unit square to triangles, keeping areas in proportion. `across` leads away from the first corner."""
        first, second, third = jnp.unstack(self.vertices[self.faces[face]], axis=1)
        height = jnp.sqrt(jnp.clip(across, jnp.finfo(across.dtype).eps ** 2, 1))
        return first + height[:, None] * (second - first + along[:, None] * (third - second))

    def areas(self) -> Array:
        first, second, third = jnp.unstack(jnp.pad(self.vertices, ((0, 0), (0, 3 - self.dim)))[self.faces], axis=1)
        normals = jnp.cross(second - first, third - first)
        scale = lax.stop_gradient(jnp.abs(normals).max(1))  # The square of a small area would underflow.
        return scale * jnp.linalg.norm(normals / scale[:, None], axis=1) / 2


def _checked_faces(faces: ArrayLike, vertices: int) -> np.ndarray:
    faces = np.asarray(faces)
    if faces.ndim != 2 or faces.shape[1] != 3 or not len(faces):
        raise ValueError(f"faces must have shape (faces, 3), one row for each triangle, got {faces.shape}")
    if faces.dtype.kind not in "iu":
        raise ValueError(f"faces must hold integer indices of vertices, got {faces.dtype}")
    if faces.min() < 0 or faces.max() >= vertices:
        raise ValueError(
            f"faces must hold indices from 0 to {vertices - 1}, one for each vertex, got {faces.min()} to {faces.max()}"
        )
    return faces


def _areas(corners: np.ndarray) -> np.ndarray:
    first, second, third = np.pad(corners.astype(float), ((0, 0), (0, 0), (0, 3 - corners.shape[2]))).swapaxes(0, 1)
    return np.linalg.norm(np.cross(second - first, third - first), axis=1) / 2


def _has_area(corners: np.ndarray) -> np.ndarray:
    """False for a triangle that is flat for its own size, and no higher than the rounding of its corners."""
    rounding = 2 * np.finfo(corners.dtype).eps * np.abs(corners).max((1, 2))
    longest = np.linalg.norm(corners.astype(float) - np.roll(corners, 1, axis=1), axis=2).max(1)
    return 2 * _areas(corners) > np.minimum(rounding, 1e-5 * longest) * longest


def _check_undistorted(exact: np.ndarray, rounded: np.ndarray) -> None:
    areas = _areas(exact)
    moved = np.abs(_areas(rounded) - areas).sum()
    if _has_area(exact).any() and moved > 0.01 * areas.sum():
        raise ValueError(f"rounding to float32 changes the faces' areas by {moved / areas.sum():.0%}; {_CENTRE}")


def _nearby(centres: np.ndarray) -> np.ndarray:
    """Each face itself, and those whose centres are nearest to its own."""
    found = cKDTree(centres).query(centres, min(_NEARBY, len(centres)))[1].reshape(len(centres), -1)
    found[:, 0] = np.arange(len(centres))  # Two faces may have the same centre.
    return found


def _along_curve(points: np.ndarray) -> np.ndarray:
    """The order of points along Morton's curve, which interleaves the bits of their coordinates."""
    offsets = (points - points.min(0)).astype(float)
    cells = (offsets / (offsets.max() or 1) * (2**_CURVE_BITS - 1)).astype("int64")
    dim = points.shape[1]
    codes = sum((cells[:, axis] >> bit & 1) << (dim * bit + axis) for bit in range(_CURVE_BITS) for axis in range(dim))
    return np.argsort(codes, kind="stable")
