import pytest

from fastvehicle import UserError, evaluate, load_features, load_model
from fastvehicle.data.manifest import load_manifest
from fastvehicle.utils.image import read_image
from fastvehicle.utils.io import read_text


@pytest.mark.parametrize(
    "load", [load_manifest, read_image, evaluate, load_features, load_model, read_text]
)
@pytest.mark.parametrize(
    ("name", "file_type"),
    [
        ("a.xlsx", "an Excel workbook"),
        ("a.HEIC", "a HEIC image"),
        ("a.npy", "a single NumPy array"),
        ("a.ckpt", "a file of tensors"),
        ("a.mp4", "a video"),
    ],
)
def test_unsupported_file_error_names_file_type(load, name, file_type, tmp_path):
    (tmp_path / name).write_bytes(b"\x93\0\xff")
    with pytest.raises(UserError, match=f"{name} is {file_type}"):
        load(tmp_path / name)


@pytest.mark.parametrize("load", [load_manifest, evaluate, load_model])
def test_image_next_to_config_is_rejected_as_data_and_weights(load, tmp_path):
    for name in ("a.avif", "config.yaml"):
        (tmp_path / name).touch()
    with pytest.raises(UserError, match=r"a\.avif is a single image, not a"):
        load(tmp_path / "a.avif")
