"""Create runs without training: random features, scored and saved as by `evaluate -o`."""

import json
import re
from dataclasses import replace

import numpy as np

from fastvehicle.data.synthetic import render_vehicle
from fastvehicle.ranking.options import ScoringOptions
from fastvehicle.runs.directory import RunDirectory
from fastvehicle.runs.rows import build_comparison_tasks
from fastvehicle.workflows.evaluate import score_tables
from tests.support import make_feature_set

COLORS = np.array(["red", "white", ""])


def make_member(seed=0, root="", noise=1.5, name=None, **options):
    """Return a `FeatureSet` in which two of every three identities have a color label."""
    features = make_feature_set(seed, noise=noise, **options)
    splits = {
        role: replace(split, extras={"color": COLORS[split.labels % 3]})
        for role, split in features.splits.items()
    }
    return replace(
        features.with_splits(splits),
        name=name or features.name,
        root=str(root),
        ms_per_image=1.0 + seed,
    )


def write_images(features, root):
    for split in features.splits.values():
        for path, label, camera in zip(split.paths, split.labels, split.cameras):
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            render_vehicle(int(label), int(camera), 0).save(root / path)


def write_run(directory, *members, analyze=False, **options):
    """Score `members` with the scoring `options`, save the results, and return `directory`."""
    tasks = build_comparison_tasks(members, ScoringOptions(**options))
    score_tables([tasks], analyze).save(RunDirectory(directory))
    return directory


def write_ablation(directory, noise_levels=(1.0, 1.5, 2.0), seed_count=3):
    """Write a run for each noise level and seed, with a config and training curves."""
    for index, noise in enumerate(noise_levels):
        for seed in range(seed_count):
            member = make_member(10 * index + seed, noise=noise, name=f"noise{index}_seed{seed}")
            member = replace(member, recipe=f"r{index}", seed=seed)
            run = RunDirectory(write_run(directory / member.name, member))
            run.config.write_text(f"SEED: {seed}\nINPUT:\n  NOISE: {noise}\n  SIZE: [8, 8]\n")
            records = [
                {"iteration": iteration, "total_loss": 9 - iteration, "val/mAP": 9.0 * iteration}
                for iteration in range(5)
            ]
            run.metrics.write_text("\n".join(map(json.dumps, records)))
    return directory


def write_fastreid_run(directory, score_row="| Depot | 90.00 | 70.00 |", gallery_count=120):
    """Write the config, log and metrics files of fast-reid's trainer."""
    run = RunDirectory(directory)
    directory.mkdir(parents=True)
    run.config.write_text("DATASETS:\n  TESTS: [Depot]\n")
    run.log.write_text(
        "=> Loaded Depot in csv format: \n| subset | # ids | # images | # cameras |\n|:-|\n"
        f"| query | 12 | 30 | 3 |\n| gallery | 12 | {gallery_count} | 3 |\n"
        f"| Dataset | Rank-1 | mAP |\n|:-|\n{score_row}\n"
    )
    run.metrics.write_text('{"iteration": 0, "total_loss": 3}\n{"iteration": 9, "total_loss": 1}\n')
    return directory


def read_page_data(page_path):
    """Return the JSON data that a report embeds for its script."""
    return json.loads(re.search(r'id="data">(.*?)</script>', page_path.read_text("utf-8"))[1])
