"""A query never matches its own image under another path or camera."""

import os
import shutil

import pytest

from fastvehicle import UserError
from fastvehicle.data.checks import find_metadata_issues, validate_dataset, validate_test_split
from fastvehicle.data.manifest import load_manifest
from fastvehicle.inference.model import extract_features
from fastvehicle.workflows.evaluate import evaluate
from tests.index.support import PixelModel, write_image


def write_gallery_and_query_copies(directory, image_count, copy):
    for vehicle in range(6):
        files = [
            write_image(directory / f"gallery/v{vehicle}/{n}.png", 9 * vehicle + n)
            for n in range(image_count)
        ]
        (directory / f"query/v{vehicle}").mkdir(parents=True)
        copy(files[0], directory / f"query/v{vehicle}/q.png")
    return directory


def write_manifest(directory, format_query_path, image_count=3):
    rows = [f"gallery/v{v}/{n}.png,v{v},gallery" for v in range(6) for n in range(image_count)]
    rows += [f"{format_query_path(f'gallery/v{v}/0.png')},v{v},query" for v in range(6)]
    (directory / "m.csv").write_text("\n".join(["path,id,split", *rows]))
    return directory / "m.csv"


def evaluate_source(source):
    dataset = load_manifest(source)
    validate_dataset(dataset)
    return dict(evaluate(extract_features([PixelModel()], dataset)))


@pytest.mark.parametrize("copy", [shutil.copy, os.symlink, os.link])
def test_load_manifest_merges_copied_or_linked_query_with_gallery_file(copy, tmp_path):
    scores = evaluate_source(write_gallery_and_query_copies(tmp_path, 3, copy))
    assert scores == evaluate_source(write_manifest(tmp_path, str)) and scores["Rank-1"] < 100


def test_load_manifest_merges_absolute_and_relative_paths(tmp_path):
    write_gallery_and_query_copies(tmp_path, 3, shutil.copy)
    assert evaluate_source(write_manifest(tmp_path, tmp_path.joinpath)) == evaluate_source(
        write_manifest(tmp_path, str)
    )


def test_validate_test_split_rejects_split_with_only_copies(tmp_path):
    with pytest.raises(UserError, match=r"besides the query itself, or copies of it\.$"):
        validate_test_split(load_manifest(write_gallery_and_query_copies(tmp_path, 1, shutil.copy)))


def test_load_manifest_merges_and_reports_copies_in_auto_split(tmp_path):
    for vehicle in range(6):
        for name, seed in (("a", vehicle), ("a copy", vehicle), ("b", 9 + vehicle)):
            write_image(tmp_path / f"v{vehicle}/{name}.png", seed)
    dataset = load_manifest(tmp_path)
    assert (len(dataset.train), len(dataset.query), len(dataset.gallery)) == (9, 6, 6)
    assert dataset.description.endswith("count as that one: 3.")


def write_manifest_with_cameras(directory, query_pattern):
    rows = [f"gallery/v{v}/{n}.png,v{v},3,gallery" for v in range(6) for n in range(3)]
    rows += [f"{query_pattern.format(v)},v{v},2,query" for v in range(6)]
    manifest = directory / "cameras.csv"
    manifest.write_text("\n".join(["path,id,camera,split", *rows]))
    return manifest


@pytest.mark.parametrize("query_pattern", ["gallery/v{}/0.png", "query/v{}/q.png"])
def test_evaluate_ignores_query_file_under_another_camera(query_pattern, tmp_path):
    write_gallery_and_query_copies(tmp_path, 3, shutil.copy)
    expected = evaluate_source(write_manifest(tmp_path, str))
    assert evaluate_source(write_manifest_with_cameras(tmp_path, query_pattern)) == expected


def test_find_metadata_issues_reports_camera_conflict(tmp_path):
    write_gallery_and_query_copies(tmp_path, 3, shutil.copy)
    dataset = load_manifest(write_manifest_with_cameras(tmp_path, "query/v{}/q.png"))
    assert [issue.code for issue in find_metadata_issues(dataset)] == ["camera-conflict"]
