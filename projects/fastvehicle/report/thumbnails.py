"""Thumbnails for HTML pages, within a byte limit, and contact sheets of search results."""

import base64
import io
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from fastvehicle.index.search import Match
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.image import FORMATS, ImageLike, read_image
from fastvehicle.utils.io import write_atomically
from fastvehicle.utils.parallel import make_slices, map_in_threads

MAX_BYTES = 11_500_000  # With its figures and text, the page stays below 15 MB.
# The `max_count` and `candidate_sizes` of each `ThumbnailBudget`.
LARGE_BUDGET = (1800, (256, 192, 160, 128, 96, 64))
SMALL_BUDGET = (1500, (128, 96, 64, 48))
_SIZE_SAMPLE_COUNT = 12

MAX_TILES = 5000
# The layout of a contact sheet, in pixels.
TILE_SIZE = 128
TILE_GAP = 8
CAPTION_HEIGHT = 32
# The label and frame color for each value of `Match.accepted`.
_MATCH_STYLES = {True: ("match", "#00795c"), False: ("no match", "#c2410c"), None: ("", "#999999")}


@dataclass
class ThumbnailBudget:
    """An ordered set of at most `max_count` image files.

    `candidate_sizes` are lengths of the longer side in pixels, in descending order. The files are
    encoded at the first size that meets the byte limit.
    """

    max_count: int
    candidate_sizes: Sequence[int]
    files: dict[str, None] = field(default_factory=dict)

    def compute_quota(self, fraction: float) -> float:
        """Return the total file count at which `fraction` of the remaining capacity is used."""
        return len(self.files) + fraction * (self.max_count - len(self.files))


class ThumbnailCollector:
    """Collects the images that a page shows as large or small thumbnails, and encodes each once."""

    def __init__(self) -> None:
        self.large = ThumbnailBudget(*LARGE_BUDGET)
        self.small = ThumbnailBudget(*SMALL_BUDGET)

    def try_add_files(self, files: Iterable[str], budget: ThumbnailBudget, quota: float) -> bool:
        """Add all `files` to `budget`, or add none and return False if it would exceed `quota`."""
        new_files = dict.fromkeys(
            file
            for file in files
            if file and file not in budget.files and file not in self.large.files
        )
        if new_files and len(budget.files) + len(new_files) > quota:
            return False
        budget.files |= new_files
        return True

    def encode_all(self) -> dict[str, str]:
        """Return a base64 JPEG for each file. Unreadable images are omitted."""
        large_files = list(self.large.files)
        small_files = [file for file in self.small.files if file not in self.large.files]
        thumbnails = _encode_within_limit(large_files, self.large.candidate_sizes, 0.7 * MAX_BYTES)
        remaining_bytes = MAX_BYTES - _count_bytes(thumbnails)
        thumbnails |= _encode_within_limit(small_files, self.small.candidate_sizes, remaining_bytes)
        return thumbnails


def _count_bytes(thumbnails: Mapping[str, str]) -> int:
    return sum(map(len, thumbnails.values()))


def _encode_within_limit(
    files: Sequence[str], candidate_sizes: Sequence[int], max_bytes: float
) -> dict[str, str]:
    """Encode `files` at the largest size that fits in `max_bytes`, or else at the smallest size.

    A size is skipped if the estimate from a sample of the files exceeds the limit.
    """
    sample = files[:: len(files) // _SIZE_SAMPLE_COUNT + 1]
    thumbnails: dict[str, str] = {}
    for size in candidate_sizes:
        sample_bytes = _count_bytes(_encode_thumbnails(size, sample))
        estimated_bytes = sample_bytes * len(files) / max(len(sample), 1)
        if estimated_bytes > max_bytes and size != candidate_sizes[-1]:
            continue
        chunks = (files[chunk_slice] for chunk_slice in make_slices(len(files), 32))
        thumbnails = {}
        for chunk_thumbnails in map_in_threads(partial(_encode_thumbnails, size), chunks):
            thumbnails |= chunk_thumbnails
        if _count_bytes(thumbnails) <= max_bytes:
            break
    return thumbnails


def _encode_thumbnails(size: int, files: Sequence[str]) -> dict[str, str]:
    """Return a base64 JPEG of at most `size` pixels a side for each readable file."""
    thumbnails = {}
    for file in filter(os.path.isfile, files):
        try:
            with Image.open(file, formats=FORMATS) as source:
                scale = min(size / max(source.size), 1)
                # A JPEG decodes several times faster at a reduced scale.
                draft_size = (math.ceil(scale * source.width), math.ceil(scale * source.height))
                source.draft("RGB", draft_size)
                image = read_image(source)
        except (UserError, OSError, RuntimeError, Image.DecompressionBombError):
            continue
        image.thumbnail((size, size), Image.Resampling.BILINEAR)
        image.info.clear()  # Pillow would copy the source's JPEG comment to the thumbnail.
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=70, optimize=True)
        thumbnails[file] = base64.b64encode(buffer.getvalue()).decode()
    return thumbnails


def write_contact_sheet(path: Path, searches: Sequence[tuple[ImageLike, Sequence[Match]]]) -> None:
    """Write a PNG or JPEG file with one row of images for each (query, matches) pair."""
    column_count = 1 + max(len(matches) for _, matches in searches)
    tile_count = column_count * len(searches)
    if tile_count > MAX_TILES:
        raise UserError(
            f"A contact sheet is limited to {MAX_TILES} images, got {tile_count}. "
            "Reduce --top or the number of queries."
        )
    column_width = TILE_SIZE + TILE_GAP
    row_height = TILE_SIZE + CAPTION_HEIGHT + TILE_GAP
    sheet_size = (TILE_GAP + column_count * column_width, TILE_GAP + len(searches) * row_height)
    sheet = Image.new("RGB", sheet_size, "white")
    draw = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(12)
    for row_index, (query, matches) in enumerate(searches):
        tiles: list[tuple[ImageLike, str, str]] = [(query, "query", "black")]
        for match in matches:
            label, color = _MATCH_STYLES[match.accepted]
            name = f"{match.identity or Path(match.path).name} {match.camera}".strip()
            tiles.append((match.path, f"{match.distance:.3f} {label}\n{name[:20]}", color))
        for column_index, (source, caption, color) in enumerate(tiles):
            x = TILE_GAP + column_index * column_width
            y = TILE_GAP + row_index * row_height
            try:
                tile = ImageOps.pad(read_image(source), (TILE_SIZE, TILE_SIZE), color="#e9edf2")
                sheet.paste(tile, (x, y))
            except UserError:  # An image may have been moved after it was indexed.
                draw.text((x + TILE_GAP, y + TILE_SIZE // 2), "image not found", "gray", font)
            draw.rectangle((x, y, x + TILE_SIZE - 1, y + TILE_SIZE - 1), outline=color, width=3)
            draw.multiline_text((x, y + TILE_SIZE + 2), caption, "black", font, spacing=2)
    with write_atomically(path) as stream:
        sheet.save(stream, "PNG" if path.suffix.lower() == ".png" else "JPEG")
