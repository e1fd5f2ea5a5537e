"""The [moe.shape] of a drafted recipe, which must hold when its layout changes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from builder.audit.model import Audit
from builder.audit.shapes import PADDINGS, fits, shape_behind
from builder.recipe.manifest import Manifest, MoeShape
from builder.runners.server.profile import Profile


def _could_be_padded(shape: MoeShape, profile: Profile) -> bool:
    return fits(shape, profile) and shape.inter_dim_on(profile) % max(PADDINGS) != 0


def shape_for_any_layout(
    audit: Audit, manifest: Manifest, dry_run: Callable[[Sequence[Profile]], Audit], notes: list[str]
) -> MoeShape | None:
    """sglang's padding shows only where a GPU's part of an expert is narrow, so a wider TP is dry-run as well."""
    shape = shape_behind(audit.coverage, audit.checkpoint, manifest)
    if shape is None or shape.pad_to:
        return shape
    widest = max(audit.profiles, key=lambda profile: profile.tp // profile.ep)
    for tp in (8, 4, 2):
        wider = replace(widest, name=f"{widest.name}-at-tp{tp}", tp=tp, dp=1, ep=1)
        if tp <= widest.tp // widest.ep or not _could_be_padded(shape, wider):
            continue
        coverage = dry_run([wider]).coverage
        if not coverage:  # sglang refuses this layout
            continue
        if for_both := shape_behind([*audit.coverage, *coverage], audit.checkpoint, manifest):
            return for_both
        notes.append(f"[moe.shape] does not give the keys of TP{tp}: tune that layout with `dayzero tables tune`")
    return shape
