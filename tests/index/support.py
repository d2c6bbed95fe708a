"""Helpers for indexes of raw vectors, and a model whose features are an image's pixels."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import faiss
import numpy as np
from PIL import Image

from fastvehicle.index.records import IndexRecord, Labels
from fastvehicle.inference.model import Model, ModelCard
from fastvehicle.utils.image import Preprocess


class PixelModel(Model):
    source = "pixels"
    precision = "float32"

    def __init__(self, **card_fields):
        self.card = ModelCard(
            "pixels", Preprocess((4, 4), (4, 4)), "cosine", digest="pixels", **card_fields
        )

    def run(self, pixels):
        return {"features": pixels.reshape(len(pixels), -1).astype(np.float32) - 128}

    def get_runtime_key(self):
        return ""


def write_image(path, seed, frame=None):
    """Write a 4 x 4 image. Images with one `seed` are equal, or near-duplicates if `frame` is set."""
    pixels = np.random.default_rng(seed).integers(8, 248, (4, 4, 3))
    if frame is not None:
        pixels += np.random.default_rng([seed, frame]).integers(-4, 5, pixels.shape)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path)
    return str(path)


def make_vector(seed, dimension=8):
    return np.random.default_rng(seed).normal(size=(1, dimension)).astype(np.float32)


def add_vectors(store, names, vectors, cameras=None):
    cameras = cameras or [""] * len(names)
    records = [
        IndexRecord(str(name), explicit=Labels(camera=camera))
        for name, camera in zip(names, cameras)
    ]
    with store.begin_write() as writer:
        writer.use_model("pixels", "pixels", "cosine")
        writer.add(records, vectors)


def search_paths(store, query, top=10**6, **options):
    return [match.path for match in store.search(query, top, **options)[0]]


def write_format1_index(directory, names, vectors, keys=None, list_count=0):
    """Write an index as release 0.1.0 did. `keys` overrides the vectors' keys, but not the rows'."""
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
    index = faiss.index_factory(
        vectors.shape[1], f"IVF{list_count},SQfp16" if list_count else "IDMap,Flat"
    )
    if list_count:
        index.by_residual = False
        index.nprobe = 8
        index.train(vectors)
    index.add_with_ids(vectors, np.arange(len(names)) if keys is None else np.array(keys))
    directory.mkdir()
    faiss.write_index(index, str(directory / "vectors-0.faiss"))
    state = {"format": 1, "identity": "pixels", "model": "pixels", "metric": "cosine"}
    state.update(vectors="vectors-0.faiss", images=len(vectors), exact=not list_count)
    with closing(sqlite3.connect(directory / "index.sqlite")) as db, db:
        db.execute("CREATE TABLE state (content TEXT)")
        db.execute("INSERT INTO state VALUES (?)", [json.dumps(state)])
        db.execute(
            "CREATE TABLE images (key INTEGER PRIMARY KEY, path TEXT UNIQUE, stamp TEXT, identity "
            "TEXT, camera TEXT COLLATE NOCASE, color TEXT COLLATE NOCASE, type TEXT COLLATE NOCASE)"
        )
        rows = [(key, str(name), f"v{key}") for key, name in enumerate(names)]
        db.executemany("INSERT INTO images VALUES (?, ?, '1 1 1', ?, '', '', '')", rows)
    return index
