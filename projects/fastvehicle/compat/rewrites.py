"""Edits to fast-reid's source that remove each wait for the GPU from a training step.

A Python condition on a tensor, or a result whose size depends on the data, blocks the host until
the GPU is idle. Each replacement gives the same values and gradients without that. They are applied
to the text as it is imported, so that a user's own checkout keeps its other changes.

Standard library only: the import hook uses this.
"""

import zlib

_NEGATIVE_TARGETS = {
    "if targets.sum() < 0: targets.zero_()": "targets = targets * (targets.sum() >= 0)"
}
_REWRITES = {
    "fastreid.modeling.meta_arch.baseline": _NEGATIVE_TARGETS,
    "fastreid.modeling.meta_arch.distiller": _NEGATIVE_TARGETS,
    "fastreid.modeling.meta_arch.mgn": _NEGATIVE_TARGETS,
    "fastreid.modeling.losses.cross_entroy_loss": {
        "torch.arange(soft_label.size(0))": (
            "torch.arange(soft_label.size(0), device=soft_label.device)"
        ),
        "max(loss.nonzero(as_tuple=False).size(0), 1)": "loss.count_nonzero().clamp(min=1)",
    },
    "fastreid.modeling.losses.triplet_loss": {
        # The mask keeps the gradient of the unselected loss finite.
        "if loss == float('Inf'): loss = F.margin_ranking_loss(dist_an, dist_ap, y, margin=0.3)": (
            "loss = torch.where(loss.isposinf(), "
            "F.margin_ranking_loss(dist_an, dist_ap, y, margin=0.3), "
            "F.soft_margin_loss((dist_an - dist_ap).masked_fill(loss.isposinf(), 0), y))"
        ),
    },
    # Every row is indexed, and a row whose target is -1 gets a margin of zero.
    "fastreid.layers.any_softmax": {
        "torch.where(targets != -1)[0]": "torch.arange(len(targets), device=targets.device)",
        "m_hot.scatter_(1, targets[index, None], self.m)": (
            "m_hot.scatter_(1, targets.clamp(min=0)[:, None], self.m).mul_(targets[:, None] != -1)"
        ),
        "m_hot.scatter_(1, targets[index, None], 1)": (
            "m_hot.scatter_(1, targets.clamp(min=0)[:, None], 1).mul_(targets[:, None] != -1)"
        ),
        "torch.where(targets == -1)[0]": "slice(0)",
    },
}
# The replacements of these modules depend on the surrounding lines, which must be fast-reid 1.4.0's.
_REQUIRED_CHECKSUMS = {
    "fastreid.modeling.losses.triplet_loss": 0x4BF99A20,
    "fastreid.layers.any_softmax": 0xC88EE87B,
}


def has_rewrites(module_name: str) -> bool:
    """Return whether `rewrite_source` can change the module."""
    return module_name in _REWRITES


def rewrite_source(module_name: str, source: str) -> str:
    """Return a module's `source` without its waits for the GPU. Line numbers are unchanged."""
    checksum = zlib.crc32(source.encode())
    if _REQUIRED_CHECKSUMS.get(module_name, checksum) != checksum:
        return source
    for original, replacement in _REWRITES[module_name].items():
        source = source.replace(original, replacement)
    return source
