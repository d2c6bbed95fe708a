"""Stored keys and strings that no file in the archives exercises."""

import json
from dataclasses import dataclass

import pytest

from fastvehicle.index.records import IndexRecord, Labels
from fastvehicle.index.schema import IndexMetadata
from fastvehicle.ranking.options import ScoringOptions
from fastvehicle.runs.rows import (
    FITTED_ON_SCORED_SPLIT,
    METHOD_LOG_PREFIX,
    ResultRow,
    list_auxiliary_inputs,
)
from fastvehicle.utils.io import encode_json


@dataclass
class Point:
    x: int


def test_to_json_rejects_a_dataclass_without_explicit_keys():
    with pytest.raises(TypeError):
        encode_json(Point(1))


def test_index_state_round_trips_ivf_parameters():
    grouping = {"images": 9, "key": 8, "reach": [0.5], "lists": [2]}
    state = IndexMetadata.from_dict(IndexMetadata().to_dict() | {"grouping": grouping})
    assert state.to_dict()["grouping"] == grouping


def test_index_names_predicted_labels_by_their_stored_keys():
    entry = IndexRecord("a.jpg", predicted=Labels.from_dict({"color": "red", "type": "van"}))
    assert entry.merge_labels(Labels(), "")[1] == "color type"


def test_row_round_trips_every_optional_key():
    keys = "paper tracks gallery_tracks refine plain members fusion weights draw_spread penalties"
    stored = {key: key for key in [*keys.split(), "dc_weight", "images_per_second"]}
    content = ResultRow.from_dict({"dataset": "d", "model": "m", **stored}).to_dict()
    assert stored.items() <= content.items()


def test_later_scoring_options_are_stored_last_and_only_if_used():
    options = ScoringOptions(tracks="mean", refine=True, travel_times=object()).to_dict()
    assert json.dumps(options).endswith(
        '"roc": false, "tracks": "mean", "refine": true, "travel_times": true}'
    )


def test_strings_that_the_leaderboard_parses_are_pinned():
    class Refinement:
        uses = ("other test images", "tracks")

    uses = list_auxiliary_inputs(
        ScoringOptions(filter="soft", travel_times=["a.jpg"]), Refinement()
    )
    assert uses == ["other test images", "test cameras", "tracks", "times", "soft attribute filter"]
    assert FITTED_ON_SCORED_SPLIT == "weights fitted on these identities"
    assert METHOD_LOG_PREFIX == "Scored by fastvehicle as "
