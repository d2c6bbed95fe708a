"""`ImageTable`, and its columns in a `Split`."""

import numpy as np
import pytest

from fastvehicle.data.dataset import ImageTable
from fastvehicle.evaluation.metrics import compute_attribute_scores
from fastvehicle.ranking.features import FeatureSet, Split, select_columns


def test_image_table_rejects_unknown_column():
    with pytest.raises(TypeError, match="ids"):
        ImageTable.from_paths(["a.jpg"], ids=["7"])


def test_select_columns_leaves_other_and_absent_columns_empty():
    query = Split(np.eye(2)[:1], [7], [1])
    gallery = Split(np.eye(2), [7, 8], [2, 3], extras={"track": np.array(["a", "b"])})
    expected = ImageTable.from_paths([""] * 3, cameras=["1", "2", "3"], tracks=["", "a", "b"])
    assert select_columns([query, gallery], ["cameras", "tracks"]) == expected


def test_compute_attribute_scores_counts_every_image_without_paths():
    extras = {"color": np.array(["red", "blue"]), "color_prob": np.array([[1.0, 0], [1.0, 0]])}
    query = Split(np.eye(2), [1, 2], [0, 0], extras=extras)
    gallery = Split(np.eye(2), [1, 2], [1, 1], extras=extras)
    features = FeatureSet(query, gallery, classes={"color": ["red", "blue"]})
    assert compute_attribute_scores(features).scores["color_accuracy"] == 50
