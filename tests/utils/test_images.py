import numpy as np
import pytest
from PIL import Image

from fastvehicle import UserError, get_cfg
from fastvehicle.config.defaults import build_preprocess
from fastvehicle.data.synthetic import render_vehicle
from fastvehicle.inference.model import Model, ModelCard
from fastvehicle.utils.image import Preprocess, read_image

from fastreid.data import data_utils
from fastreid.data.transforms import build_transforms

IMAGE = render_vehicle(0, 0, 0).crop((0, 0, 64, 45))
GRAY_IMAGE = IMAGE.convert("L")


@pytest.mark.parametrize("read", [read_image, data_utils.read_image])
@pytest.mark.parametrize(
    ("name", "stored", "expected"),
    [
        ("grey.jpg", GRAY_IMAGE, GRAY_IMAGE),
        ("alpha.png", IMAGE.convert("RGBA"), IMAGE),
        ("clear.png", Image.new("RGBA", (4, 4)), Image.new("RGB", (4, 4), "white")),
        ("palette.png", IMAGE.quantize(), IMAGE),
        ("print.jpg", IMAGE.convert("CMYK"), IMAGE),
        ("deep.png", Image.fromarray(np.asarray(GRAY_IMAGE).astype(np.uint16) * 257), GRAY_IMAGE),
        ("bits.png", GRAY_IMAGE.convert("1"), GRAY_IMAGE.convert("1")),
        ("web.webp", IMAGE, IMAGE),
        ("new.avif", IMAGE, IMAGE),
    ],
)
def test_read_image_converts_every_mode_to_rgb(read, name, stored, expected, tmp_path):
    stored.save(tmp_path / name, quality=100)
    assert (
        np.abs(np.asarray(read(str(tmp_path / name)), float) - expected.convert("RGB")).mean() < 5
    )


def test_read_image_applies_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    IMAGE.rotate(90, expand=True).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(read_image(tmp_path / "a.png"), IMAGE)


def test_read_image_names_truncated_file(tmp_path):
    path = tmp_path / "truncated.jpg"
    IMAGE.save(path)
    path.write_bytes(path.read_bytes()[:800])
    with pytest.raises(UserError, match=r"truncated\.jpg"):
        read_image(path)


@pytest.mark.parametrize(("size", "crop"), [([30, 20], None), ([37], [32]), ([41, 41], [30, 20])])
def test_preprocess_matches_fastreid_transforms(size, crop):
    cfg = get_cfg()
    cfg.merge_from_list(
        ["INPUT.SIZE_TEST", size, "INPUT.CROP.ENABLED", bool(crop), "INPUT.CROP.SIZE", crop or [1]]
    )
    expected = build_transforms(cfg, is_train=False)(IMAGE).permute(1, 2, 0)
    assert np.array_equal(build_preprocess(cfg)(IMAGE), expected)


def test_read_image_rejects_image_above_megapixel_limit(tmp_path):
    (tmp_path / "big.ppm").write_bytes(b"P6 16320 12240 255 ")
    with pytest.raises(UserError, match=r"big\.ppm: it has more than 178 megapixels"):
        read_image(tmp_path / "big.ppm")


class MeanColorModel(Model):
    card = ModelCard("mean", Preprocess((8, 8)), "cosine")
    source = "mean"

    def run(self, pixels):
        return {"features": pixels.mean(axis=(1, 2))}

    def get_runtime_key(self):
        return ""


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (np.asarray(IMAGE)[40:20, 40:20], "empty"),
        (IMAGE.crop((5, 5, 5, 20)), "empty"),
        (None, "None"),
        (b"\xff\xd8", "bytes"),
        (np.zeros((8, 8, 3)), "uint8"),
    ],
)
def test_embed_error_names_index_of_invalid_image(image, cause):
    with pytest.raises(UserError, match=rf"images\[40\]: .*{cause}"):
        MeanColorModel().embed([*[IMAGE] * 40, image])
    with pytest.raises(UserError, match=rf"images\[0\]: .*{cause}"):
        MeanColorModel().embed(image)
