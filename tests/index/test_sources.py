"""The images that `Index.add` and `Index.remove` select, and the precedence of labels."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from fastvehicle import UserError, open_index
from fastvehicle.workflows import index as workflow
from tests.index.support import PixelModel, write_image

IMAGE_PATH = "all/photos/car/1.png"


def write_manifest(row, name="cars.csv"):
    Path(name).write_text(f"path,id,camera,color,type\n{row}\n")
    return name


def get_indexed_labels(index):
    (match,) = index.search(IMAGE_PATH)[0]
    return match.identity, match.camera, match.color, match.type


def open_index_with_predictions(color, monkeypatch):
    class AttributeModel(PixelModel):
        def run(self, pixels):
            probabilities = np.ones((len(pixels), 1), np.float32)
            return {**super().run(pixels), "color_prob": probabilities, "type_prob": probabilities}

    model = AttributeModel(classes={"color": [color], "type": [f"{color} van"]})
    monkeypatch.setattr(workflow, "load_model", lambda source, **options: model)
    return workflow.Index("index", PixelModel(), "attributes")


@pytest.mark.parametrize("source", [IMAGE_PATH, "all", "all/photos", "all/photos/car", "bare.csv"])
@pytest.mark.parametrize(
    "modify_file",
    [lambda: 0, lambda: os.chmod(IMAGE_PATH, 0o600), lambda: write_image(IMAGE_PATH, 1)],
)
def test_add_keeps_labels_when_source_has_no_new_labels(source, modify_file, index):
    index.add(write_manifest(f"{write_image(IMAGE_PATH, 0)},v1,north,red,van"))
    write_manifest(f"{IMAGE_PATH},,,,", "bare.csv")
    modify_file()
    index.add(source)
    assert get_indexed_labels(index) == ("v1", "north", "red", "van")


def test_add_directory_fills_missing_label_without_replacing(index):
    for source in (write_image(IMAGE_PATH, 0), "all/photos", "all"):
        index.add(source)
    assert get_indexed_labels(index)[0] == "car"


def test_add_manifest_replaces_stored_labels(index):
    index.add(write_manifest(f"{write_image(IMAGE_PATH, 0)},v1,north,red,van"))
    counts = index.add(write_manifest(f"{IMAGE_PATH},v2,south,blue,bus"))
    assert counts == {"added": 0, "updated": 1, "unchanged": 0}
    assert get_indexed_labels(index) == ("v2", "south", "blue", "bus")


@pytest.mark.parametrize("order", [1, -1])
def test_add_prefers_manifest_labels_among_sources(order, index):
    index.add(
        [write_manifest(f"{write_image(IMAGE_PATH, 0)},v1,north,,"), "all", IMAGE_PATH][::order]
    )
    assert get_indexed_labels(index) == ("v1", "north", "", "")


def test_add_prediction_replaces_prediction_but_not_explicit_label(index, monkeypatch):
    open_index_with_predictions("green", monkeypatch).add(
        write_manifest(f"{write_image(IMAGE_PATH, 0)},v1,,red,")
    )
    assert get_indexed_labels(index)[2:] == ("red", "green van")
    open_index_with_predictions("white", monkeypatch).add(IMAGE_PATH)
    assert get_indexed_labels(index)[2:] == ("red", "white van")


def test_add_accepts_directory_without_labels(index):
    index.add(Path(write_image("loose/1.png", 0)).parent)
    write_image(IMAGE_PATH, 0)
    assert get_indexed_labels(index) == ("", "", "", "")


@pytest.mark.parametrize("sources", ["", " ", [IMAGE_PATH, ""]])
@pytest.mark.parametrize("operation", ["add", "remove"])
def test_add_and_remove_reject_empty_path(operation, sources, index):
    index.add(write_image(IMAGE_PATH, 0))
    with pytest.raises(UserError, match="path is empty"):
        getattr(index, operation)(sources)
    assert len(index) == 1


def test_open_index_rejects_empty_path():
    with pytest.raises(UserError, match="path is empty"):
        open_index("", PixelModel())


@pytest.mark.parametrize("source", ["photos", "./photos/", "alias"])
@pytest.mark.parametrize("deleted", [None, "photos", "outside"])
def test_remove_directory_includes_images_added_through_links(source, deleted, index):
    unrelated_files = [write_image(name, 0) for name in ("photos2/a.png", "outside/other.png")]
    for name in ("photos/a/1.png", "outside/b/1.png", "outside/c.png"):
        write_image(name, 1)
    Path("photos/b").symlink_to("../outside/b")
    Path("photos/a/2.png").symlink_to("../../outside/c.png")
    Path("alias").symlink_to("photos")
    index.add(unrelated_files)
    assert index.add(source)["added"] == 3
    if deleted:
        shutil.rmtree(deleted)
    assert index.remove(source) == 3 and len(index) == 2


def test_remove_directory_with_manifest_removes_only_listed_images(index):
    unlisted = write_image("photos/unlisted.png", 0)
    index.add(unlisted)
    write_manifest(f"../{write_image(IMAGE_PATH, 1)},v1,,,", "photos/manifest.csv")
    assert index.add("photos")["added"] == index.remove("photos") == 1
    assert [match.path for match in index.search(IMAGE_PATH)[0]] == [os.path.realpath(unlisted)]


def test_remove_does_not_create_index(index):
    with pytest.raises(UserError, match="not an index"):
        index.remove(IMAGE_PATH)
    assert not Path("index").exists()


@pytest.mark.parametrize(("link", "argument"), [("current", "current"), ("p/current", "p")])
def test_remove_retargeted_link_removes_original_images(link, argument, index):
    old, new = (os.path.abspath(write_image(f"d{n}/0.png", n)) for n in (1, 2))
    os.mkdir("p")
    os.symlink(os.path.dirname(old), link)
    index.add([argument, "d2"])
    os.remove(link)
    os.symlink(os.path.dirname(new), link)
    assert index.remove(argument) == 1
    assert [match.path for match in index.search(new)[0]] == [new]


def test_remove_warns_about_unmatched_source(index, capsys):
    index.add(write_image(IMAGE_PATH, 0))
    assert index.remove(["all", "all/photos", "typo"]) == 1
    assert "holds none of typo." in capsys.readouterr().err


@pytest.mark.parametrize("camera", ["1", "001", 1, [1.0]])
def test_search_camera_filter_matches_every_spelling(camera, index):
    for n, spelling in enumerate(["01", "1", "1.0", "10"]):
        index.add(write_manifest(f"{write_image(f'{n}.png', n)},v1,{spelling},,"))
    matches = index.search("0.png", camera=camera, color=None)[0]
    assert {match.camera for match in matches} == {"01", "1", "1.0"}


def test_add_treats_equivalent_label_spelling_as_unchanged(index):
    index.add(write_manifest(f"{write_image(IMAGE_PATH, 0)},7,1,,"))
    assert index.add(write_manifest(f"{IMAGE_PATH},7.0,01,,"))["unchanged"] == 1


def test_add_directory_does_not_replace_junk_identity(index):
    index.add(write_manifest(f"{write_image(IMAGE_PATH, 0)},v1,,,"))
    index.add(write_manifest(f"{IMAGE_PATH},-1,,,"))
    index.add("all/photos")
    assert get_indexed_labels(index)[0] == ""


def test_search_command_rejects_sheet_that_overwrites_indexed_image(index, cli, monkeypatch):
    index.add(write_image(IMAGE_PATH, 0))
    monkeypatch.setattr(workflow, "load_model", lambda source, **options: PixelModel())
    assert "indexed image" in cli(
        "search", "index", write_image("q.png", 1), "--sheet", IMAGE_PATH, fails=True
    )


def test_search_error_for_moved_model_names_model_option(index):
    index.add(write_image(IMAGE_PATH, 0))
    with pytest.raises(UserError, match="--model"):
        open_index("index").search(IMAGE_PATH)
