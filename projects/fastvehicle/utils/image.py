"""Decode images to RGB as a viewer displays them, and resize them for a model."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import Image, ImageOps

from fastvehicle.utils.errors import IMAGE_FILE, IMAGE_ROLE, UserError, check_file_type
from fastvehicle.utils.io import PathLike

ImageLike = PathLike | Image.Image | np.ndarray
# Naming the formats keeps Pillow from handing a disguised PostScript file to Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF", "PPM")
SUFFIXES = tuple(IMAGE_FILE.suffixes.split())
MAX_MEGAPIXELS = 178  # Just under Pillow's own limit.
# Pillow warns of a decompression bomb at half of that, which phone cameras exceed. A filter around
# each call would not be thread-safe.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def is_image_name(name: str) -> bool:
    """Return whether `name` has a supported image suffix and is not a hidden file."""
    return name.lower().endswith(SUFFIXES) and not name.startswith(".")


def read_image(source: ImageLike) -> Image.Image:
    """Return an upright 8-bit RGB image from a path, a PIL image or an (H, W, 3) uint8 array."""
    path = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    try:
        return _decode_image(source)
    except Image.UnidentifiedImageError:
        check_file_type(path, IMAGE_ROLE, [IMAGE_FILE])
        cause = f"it is damaged, or in none of the formats {', '.join(FORMATS)}"
    except Image.DecompressionBombError:
        cause = f"it has more than {MAX_MEGAPIXELS} megapixels, which is the limit. Downscale it"
    # The AVIF decoder raises RuntimeError for a damaged file.
    except (OSError, ValueError, SyntaxError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
    subject = f"the image {path}" if path else "the image"
    raise UserError(f"Cannot read {subject}: {cause}.")


def _decode_image(source: ImageLike) -> Image.Image:
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.shape[2:] not in ((), (3,), (4,)) or source.ndim < 2:
            raise ValueError(
                f"an image array must be uint8 RGB of shape (height, width, 3), "
                f"not {source.dtype} of shape {source.shape}"
            )
        _check_size(source.shape[1], source.shape[0])
        source = Image.fromarray(source)
    if isinstance(source, Image.Image):
        _check_size(*source.size)
        return _convert_to_rgb(ImageOps.exif_transpose(source))
    if not (isinstance(source, str | os.PathLike) or hasattr(source, "read")):
        actual = "None" if source is None else f"of type {type(source).__name__}"
        raise ValueError(f"it is {actual}. Expected a path, a PIL image or a uint8 RGB array")
    with Image.open(source, formats=FORMATS) as image:
        return _decode_image(image)


def _check_size(width: int, height: int) -> None:
    if not width * height:
        raise ValueError(f"it is empty, with width {width} and height {height}. Check its crop box")
    if width * height > MAX_MEGAPIXELS * 10**6:
        raise Image.DecompressionBombError


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit gray to white instead of scaling it.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@dataclass(frozen=True)
class Preprocess:
    """A test-time resize, bicubic as in fast-reid by default, then an optional center crop.

    Sizes are (height, width). A single `size` is the length of the shorter side.
    """

    size: tuple[int, ...]
    crop: tuple[int, ...] = ()
    interpolation: str = "bicubic"  # A lowercase name from `Image.Resampling`.

    def __repr__(self) -> str:
        # Model digests hash this text, and indexes store them, so it must never change.
        suffix = (
            "" if self.interpolation == "bicubic" else f", interpolation={self.interpolation!r}"
        )
        return f"Preprocess(size={self.size!r}, crop={self.crop!r}{suffix})"

    def to_dict(self) -> dict[str, Any]:
        """Return the `preprocess` entry of export.json."""
        return {
            "size": self.size,
            "crop": self.crop,
            "interpolation": self.interpolation,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Invert `to_dict`. Earlier exports have no `interpolation`."""
        return cls(
            size=tuple(stored["size"]),
            crop=tuple(stored["crop"]),
            interpolation=stored.get("interpolation", "bicubic"),
        )

    def __post_init__(self) -> None:
        if not self.crop and (len(self.size) != 2 or min(self.size) <= 0):
            raise UserError(
                f"INPUT.SIZE_TEST {list(self.size)} gives images of different shapes. "
                "Set it to [height, width]."
            )

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width of the result."""
        output_size = self.crop or self.size
        return output_size[0], output_size[-1]

    def __call__(self, image: Image.Image) -> np.ndarray:
        """Resize and crop `image`, and return it as (H, W, 3) uint8."""
        if self.size[0] > 0:
            height = self.size[0]
            width = self.size[-1]
            if len(self.size) == 1:
                shorter_side = min(image.size)
                width, height = (int(self.size[0] * side / shorter_side) for side in image.size)
            image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        if self.crop:
            height, width = self.shape
            left = round((image.width - width) / 2)
            top = round((image.height - height) / 2)
            image = image.crop((left, top, left + width, top + height))
        return np.asarray(image)
