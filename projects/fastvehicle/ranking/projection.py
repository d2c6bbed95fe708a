"""Linear projections of features, fitted on training images: PCA and within-class whitening."""

from dataclasses import dataclass

import numpy as np

from fastvehicle.utils.io import PathLike
from fastvehicle.utils.npz import read_arrays, write_arrays

# Added to every variance, as a fraction of the mean variance. It prevents directions with little
# variance in the training images from dominating. The between-class variance spans fewer
# directions than the within-class variance, so the total covariance needs more shrinkage.
SHRINKAGE = 0.3
TOTAL_SHRINKAGE = 3.0


@dataclass(frozen=True)
class LinearProjection:
    """Maps (N, D) features to `(features - mean) @ matrix`, which are compared by cosine."""

    mean: np.ndarray
    matrix: np.ndarray

    @classmethod
    def fit_within_class(
        cls, features: np.ndarray, identities: np.ndarray, total_fraction: float = 0.0
    ) -> "LinearProjection":
        """Fit WCCN, which scales down the directions in which a vehicle's images differ.

        `total_fraction` of the whitening uses the total covariance instead. Its directions mostly
        separate the training vehicles, and do not generalize to new vehicles.
        """
        _, codes = np.unique(identities, return_inverse=True)
        class_sums = np.zeros((codes.max() + 1, features.shape[1]))
        np.add.at(class_sums, codes, features)
        class_means = class_sums / np.bincount(codes)[:, None]
        mean = features.mean(axis=0, dtype=np.float64)
        scatter = (1 - total_fraction) * _compute_scatter(features - class_means[codes])
        if total_fraction:
            scatter = scatter + total_fraction * _compute_scatter(features - mean)
        variances, axes = np.linalg.eigh(scatter)
        variances = variances.clip(min=0) + SHRINKAGE + total_fraction * TOTAL_SHRINKAGE
        matrix = axes / np.sqrt(variances)
        return cls(mean.astype(np.float32), matrix.astype(np.float32))

    @classmethod
    def fit(
        cls, features: np.ndarray, dimension: int, whitening_power: float
    ) -> "LinearProjection":
        """Fit PCA, dividing each component by its standard deviation to `whitening_power`.

        A power of 0 is no whitening, and 1 is full whitening. There are fewer than `dimension`
        components if the features have a lower rank.
        """
        from sklearn.decomposition import PCA  # Slow to import, and not needed by `load`.

        pca = PCA(min(dimension, *features.shape), random_state=0).fit(features.astype(np.float64))
        relative_variances = pca.explained_variance_ / max(pca.explained_variance_[0], 1e-30)
        keep_mask = relative_variances > 1e-9
        scales = relative_variances[keep_mask] ** (-whitening_power / 2)
        matrix = pca.components_[keep_mask].T * scales
        return cls(pca.mean_.astype(np.float32), np.ascontiguousarray(matrix, np.float32))

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return (features - self.mean) @ self.matrix

    def compose(self, other: "LinearProjection") -> "LinearProjection":
        """Return this projection followed by `other`, which was fitted on its zero-mean output."""
        return LinearProjection(self.mean, self.matrix @ other.matrix)

    def save(self, path: PathLike) -> None:
        """Write the projection as an .npz file."""
        write_arrays(path, {"mean": self.mean, "matrix": self.matrix}, {})

    @classmethod
    def load(cls, path: PathLike) -> "LinearProjection":
        """Read a file that `save` wrote."""
        arrays, _ = read_arrays(path)
        return cls(arrays["mean"], arrays["matrix"])


def _compute_scatter(deviations: np.ndarray) -> np.ndarray:
    """Return the (D, D) covariance of (N, D) `deviations`, scaled to a mean variance of 1."""
    scatter = deviations.T @ deviations
    return scatter / max(scatter.diagonal().mean(), 1e-30)
