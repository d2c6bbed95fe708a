"""Synthetic features of vehicles with a specified number of images each."""

import numpy as np

from fastvehicle.ranking.features import Split


def generate_vehicle_split(sizes, cameras=2, noise=1.1, nuisance=1.0, seed=0, dimension=64):
    """Return `sizes[i]` images of identity i, assigned round-robin to `cameras` cameras.

    `nuisance` scales the camera bias and the viewpoint variation.
    """
    random = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(sizes)), sizes)
    camera_codes = np.arange(len(labels)) % cameras
    viewpoints = random.normal(size=(len(labels), 3)) @ random.normal(size=(3, dimension))
    features = random.normal(size=(len(sizes), dimension))[labels]
    features += noise * random.normal(size=features.shape)
    camera_biases = random.normal(size=(cameras, dimension))
    features += nuisance * 0.3 * (viewpoints + camera_biases[camera_codes])
    return Split(features.astype(np.float32), labels, camera_codes)
