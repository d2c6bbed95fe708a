"""The output of `link`: a manifest with identities, and an HTML page for reviewing the links."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np

from fastvehicle.clustering.linking import LinkResult
from fastvehicle.data.manifest import HEADER
from fastvehicle.report.thumbnails import ThumbnailCollector
from fastvehicle.utils.errors import UserError
from fastvehicle.utils.io import write_text
from fastvehicle.utils.tables import format_csv_rows

MAX_LINKS = 300
MAX_IMAGES_PER_TRACK = 3
PAGE_MARKER = '<meta name="fastvehicle-links"'


@dataclass(frozen=True)
class TrackPreview:
    """One track of a link: its first manifest row, its image count, and the files to show."""

    first_row: int
    image_count: int
    files: list[str]


def get_review_page_path(manifest: Path) -> Path:
    """Return the path of the review page for a linked manifest."""
    return manifest.with_suffix(".html")


def check_output_replaceable(manifest: Path) -> None:
    """Raise `UserError` unless the output files are absent or are unmodified output of `link`.

    Users correct the manifest by hand. The page stores its SHA-256 digest to detect that.
    """
    if manifest.suffix.lower() != ".csv" or manifest.is_dir():
        raise UserError(f"The output must be a .csv file, got {manifest}.")
    page_path = get_review_page_path(manifest)
    page_bytes = _read_bytes(page_path)
    manifest_bytes = _read_bytes(manifest)
    if page_bytes and PAGE_MARKER.encode() not in page_bytes:
        raise UserError(f"{page_path} exists and was not written by `link`. Choose another output.")
    if manifest_bytes and hashlib.sha256(manifest_bytes).hexdigest().encode() not in page_bytes:
        raise UserError(
            f"{manifest} exists, and {page_path.name} does not confirm that it is unmodified output "
            "of `link`. It may hold corrections, so choose another output or delete it."
        )


def write_links(result: LinkResult, manifest: Path) -> None:
    """Write the linked manifest, and its review page in the same directory."""
    check_output_replaceable(manifest)
    images = result.images
    root = os.path.realpath(result.root)
    output_directory = manifest.parent.resolve()
    if os.path.splitdrive(root)[0] == os.path.splitdrive(output_directory)[0]:
        root = os.path.relpath(root, output_directory)
    paths = images.paths if root == "." else [os.path.join(root, path) for path in images.paths]
    columns = {"path": paths, "id": result.ids}
    columns["confidence"] = [f"{value:.3f}" for value in result.confidences]
    for name, cells in zip(HEADER[1:], images.all_columns[1:]):
        if any(cells):
            columns["given_id" if name == "id" else name] = cells
    write_text(manifest, format_csv_rows([list(columns), *zip(*columns.values())]))
    write_text(get_review_page_path(manifest), _render_review_page(result, manifest))


def _read_bytes(path: Path) -> bytes:
    """Read `path`, or return b"" if it does not exist."""
    try:
        return path.read_bytes() if path.exists() else b""
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _build_track_preview(
    result: LinkResult, first_row: int, collector: ThumbnailCollector
) -> TrackPreview:
    """Select evenly spaced images of the track at `first_row`, and add them to `collector`."""
    rows = np.flatnonzero(result.tracks == result.tracks[first_row])
    offsets = np.unique(np.linspace(0, len(rows) - 1, MAX_IMAGES_PER_TRACK).round().astype(int))
    files = [os.path.join(result.root, result.images.paths[row]) for row in rows[offsets]]
    collector.try_add_files(files, collector.large, collector.large.max_count)
    return TrackPreview(first_row, len(rows), files)


def _render_review_page(result: LinkResult, manifest: Path) -> str:
    collector = ThumbnailCollector()
    preview_pairs = [
        [_build_track_preview(result, row, collector) for row in row_pair]
        for row_pair in result.groups.links[:MAX_LINKS].tolist()
    ]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("assets")),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("links.html").render(
        name=manifest.name,
        digest=hashlib.sha256(_read_bytes(manifest)).hexdigest(),
        counts=result.to_dict(),
        links=list(zip(result.groups.link_confidences, preview_pairs)),
        images=result.images,
        ids=result.ids,
        thumbnails=collector.encode_all(),
    )
