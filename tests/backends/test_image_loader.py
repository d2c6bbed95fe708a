"""The GPU's image loader, run on the CPU. Triton's interpreter runs the resize kernel."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

from fastvehicle import UserError
from fastvehicle.backends import image_loader
from fastvehicle.backends.image_loader import ImageLoader, choose_batch_size
from fastvehicle.inference.model import Model, ModelCard, run_models
from fastvehicle.utils import decoder_pool
from fastvehicle.utils.image import Preprocess, read_image
from tests.support import run_python, write_varied_images

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="worker processes need Linux")
RESIZE = Preprocess((12, 16))
CROP = Preprocess((14,), (10, 10))


class PixelModel(Model):
    """Returns its input pixels as features, and records each input."""

    is_on_gpu = True
    source = "pixels"

    def __init__(self, loader, preprocess=CROP):
        self.loader = loader
        self.card = ModelCard("pixels", preprocess, "cosine")
        self.inputs = []

    def run(self, pixels):
        self.inputs.append(pixels)
        return {"features": pixels.flatten(1).float().numpy()}

    def get_runtime_key(self):
        return ""


def compute_expected_features(files, preprocess=CROP):
    return np.stack([preprocess(read_image(file)).ravel() for file in files])


@pytest.fixture
def files(tmp_path):
    return write_varied_images(tmp_path, 40, (12, 16))


@pytest.fixture
def loader(monkeypatch):
    """A loader that uses two workers for any list of files, in batches of 20."""
    monkeypatch.setattr(image_loader, "get_core_count", lambda: 3)
    monkeypatch.setattr(image_loader, "MIN_FILES_TO_START_POOL", 1)
    monkeypatch.setattr(image_loader, "MIN_FILES_TO_USE_POOL", 1)
    monkeypatch.setattr(decoder_pool, "MAX_CHUNK_IMAGES", 3)
    loader = ImageLoader(torch.device("cpu"))
    loader.get_batch_size = lambda pixel_count: 20
    yield loader
    if loader._pool:
        loader._pool.stop_workers()


@pytest.fixture
def forbid_decoding_in_caller(monkeypatch):
    monkeypatch.setattr("fastvehicle.inference.model.read_image", None)
    monkeypatch.setattr(decoder_pool, "read_image", None)


@pytest.fixture
def resize_kernel(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    return pytest.importorskip("fastvehicle.backends.triton_kernels", exc_type=ImportError)


@pytest.mark.slow
def test_workers_give_each_preprocess_pillows_pixels(
    loader, files, resize_kernel, forbid_decoding_in_caller, capsys
):
    results = run_models([PixelModel(loader, RESIZE), PixelModel(loader, CROP)], files)
    for result, preprocess in zip(results, (RESIZE, CROP)):
        expected = compute_expected_features(files, preprocess)
        np.testing.assert_array_equal(result.outputs["features"], expected)
    assert capsys.readouterr().err == ""


def test_pack_images_resizes_images_that_exceed_the_slot():
    images = [Image.new("RGB", (40, 20))] * 3
    chunk = decoder_pool.Chunk([""] * 3, [RESIZE], frozenset([RESIZE]))
    layout = decoder_pool.pack_images(images, chunk, np.zeros(1200, np.int32))
    assert layout[:, 0].tolist() == [[0, 20, 40], [800, 12, 16], [992, 12, 16]]


def test_wrong_resize_kernel_falls_back_to_pillow(
    loader, files, resize_kernel, monkeypatch, capsys
):
    resize_images = resize_kernel.resize_images
    monkeypatch.setattr(resize_kernel, "resize_images", lambda *args: resize_images(*args) | 1)
    features = PixelModel(loader, RESIZE).embed(files)
    np.testing.assert_array_equal(features, compute_expected_features(files, RESIZE))
    assert capsys.readouterr().err.count("differ from Pillow's") == 1


@pytest.mark.parametrize("as_arrays", [False, True])
def test_models_share_one_upload(loader, files, as_arrays):
    first, second = PixelModel(loader), PixelModel(loader)
    run_models([first, second], [np.asarray(read_image(f)) for f in files] if as_arrays else files)
    assert [a is b for a, b in zip(first.inputs, second.inputs)] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("content", [b"", b"not an image", "truncated", None])
def test_unreadable_file_raises_the_error_of_read_image(loader, files, content):
    path = Path(files[24])
    if content is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-20] if content == "truncated" else content)
    with pytest.raises(UserError) as expected:
        read_image(path)
    with pytest.raises(UserError) as actual:
        PixelModel(loader).embed(files)
    assert str(actual.value) == str(expected.value)


def test_call_after_an_error_gets_its_own_images(loader, files, monkeypatch):
    with pytest.raises(UserError):
        PixelModel(loader).embed(["missing.jpg", *files])
    monkeypatch.setattr("fastvehicle.inference.model.read_image", None)
    features = PixelModel(loader).embed(files[::-1])
    np.testing.assert_array_equal(features, compute_expected_features(files[::-1]))


def test_callers_setting_for_truncated_images_applies(loader, files, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    Path(files[24]).write_bytes(Path(files[24]).read_bytes()[:-20])
    np.testing.assert_array_equal(PixelModel(loader).embed(files), compute_expected_features(files))


def test_relative_paths_follow_the_callers_directory(
    loader, files, tmp_path, monkeypatch, forbid_decoding_in_caller
):
    expected = PixelModel(loader).embed(files)
    monkeypatch.chdir(tmp_path)
    features = PixelModel(loader).embed([os.path.basename(file) for file in files])
    np.testing.assert_array_equal(features, expected)


def test_threads_finish_the_call_when_a_worker_exits(loader, files, capsys):
    class WorkerKillingModel(PixelModel):
        def run(self, pixels):
            if not self.inputs:
                process, _ = loader._pool._workers[0]
                process.kill()
                process.wait()
            return super().run(pixels)

    features = WorkerKillingModel(loader).embed(files)
    np.testing.assert_array_equal(features, compute_expected_features(files))
    assert capsys.readouterr().err.count("worker processes failed") == 1


def test_threads_finish_the_call_when_the_device_is_out_of_memory(loader, files):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    loader._upload_chunks = raise_out_of_memory
    np.testing.assert_array_equal(PixelModel(loader).embed(files), compute_expected_features(files))


def test_few_files_start_no_workers(loader, files, monkeypatch):
    monkeypatch.setattr(image_loader, "MIN_FILES_TO_START_POOL", len(files) + 1)
    PixelModel(loader).embed(files)
    assert loader._pool is None


def test_workers_do_not_import_an_unguarded_script(files, tmp_path):
    marker = tmp_path / "executions"
    (tmp_path / "script.py").write_text(
        "from fastvehicle.utils.decoder_pool import Chunk, DecoderPool, Preprocess\n"
        f"print('once', file=open({str(marker)!r}, 'a'), flush=True)\n"
        f"chunk = Chunk({files[:2]!r}, [Preprocess((4, 4))], frozenset())\n"
        "list(DecoderPool(2).decode_chunks([chunk, chunk]))\n"
    )
    run_python(tmp_path / "script.py")
    assert marker.read_text() == "once\n"


@pytest.mark.parametrize(
    ("gigabytes", "side", "expected"),
    [(80, 224, 256), (8, 224, 64), (80, 384, 64), (80, 32, 1024), (2, 4000, 1)],
)
def test_choose_batch_size_follows_memory_and_image_size(gigabytes, side, expected):
    assert choose_batch_size(gigabytes * 10**9, side * side) == expected
