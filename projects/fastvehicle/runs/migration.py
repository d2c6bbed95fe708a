"""Convert the runs, results and exports of release 0.1.0 to the current format when they are read.

Each `upgrade_*` function accepts either format and returns the current one. No file is changed.
Both formats have version 1, so they are distinguished by their keys and files. The file names here
are those of release 0.1.0, which wrote no model.json.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fastvehicle.evaluation.metrics import PerQueryResults
from fastvehicle.utils.io import parse_config_dict, read_json, read_text

# Lists the networks and fusion weights of a multi-network run.
LEGACY_SPEC_FILE = "parts.json"


def is_legacy_run_finished(directory: Path) -> bool:
    """Return whether `directory`, which has no model.json, is a finished run of release 0.1.0."""
    if not (directory / LEGACY_SPEC_FILE).exists():
        training_path = directory / "training.json"
        if not ((directory / "model_final.pth").exists() and training_path.exists()):
            return False
        if read_json(training_path).get("seals"):  # A later release has yet to write model.json.
            return False
    # The projection was written after the weights, and the results last.
    config = parse_config_dict(read_text(directory / "config.yaml"))
    if not int(config["TEST"]["PCA"]["DIM"]):
        return True
    return (directory / "compression.npz").exists() or (directory / "results.json").exists()


def read_legacy_spec(directory: Path) -> dict[str, Any]:
    """Return the entries of model.json for a finished run of release 0.1.0 or of fast-reid."""
    spec_path = directory / LEGACY_SPEC_FILE
    fusion = read_json(spec_path) if spec_path.exists() else {}
    networks = fusion.pop("members", ["."])
    settings = {} if (directory / "compression.npz").exists() else {"TEST.PCA.DIM": 0}
    return {"networks": networks, "fusion": fusion, "settings": settings, "digest": "", "files": {}}


def upgrade_training(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Add the missing keys to the content of training.json."""
    return {"kept": {}, "code": "", **stored}


def upgrade_results(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Add the missing keys to the content of results.json. Release 0.1.0 scored only test splits."""
    correlations = {}
    for table, correlation in stored.get("correlation", {}).items():
        correlations[table] = {"on": "test", **correlation}
    selections = {}
    for table, selection in stored.get("selection", {}).items():
        steps = [{"val_scores": None, **step} for step in selection["steps"]]
        selections[table] = {"scored": "test", "costs": (), **selection, "steps": steps}
    return {**stored, "correlation": correlations, "selection": selections}


def upgrade_per_query_results(stored: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    """Add the derived arrays to one row of outcomes.npz. Release 0.1.0 stored every rank instead."""
    if "kept" in stored:
        return stored
    per_query = PerQueryResults.from_ranks(
        queries=stored["queries"],
        draws=stored["draws"],
        match_counts=stored["counts"],
        matches=stored["matches"],
        ranks=stored["ranks"],
        nearest_negatives=stored["wrong"],
    )
    return {
        **stored,
        "kept": per_query.stored_counts,
        "last_ranks": per_query.last_ranks,
        "step": per_query.step_ap,
        "trapezoid": per_query.trapezoid_ap,
    }


def upgrade_export(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Add the missing keys to the content of export.json.

    Release 0.1.0 stored `trained_on`, a digest of the dataset's path, and no image fingerprints.
    """
    training_hashes = stored.get("seen") or {"places": [stored["trained_on"]], "lost": True}
    return {"name": "", "precision": "auto", "digest": "", **stored, "seen": training_hashes}
