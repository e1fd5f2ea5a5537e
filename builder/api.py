"""dayzero as a library: a function for each command. docs/api.md is its manual.

Each function lives with its feature, and is imported when it is first used, so a program pays only for what it calls.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from builder.errors import BadInput, CheckFailed, DayzeroError, FailureNotAttached, NotFound, Unavailable

if TYPE_CHECKING:
    from builder.audit.entry import audit, new
    from builder.bench.accuracy import measure_accuracy as evaluate
    from builder.bench.compare import compare_reports as compare
    from builder.bench.speed import bench
    from builder.bisect.entry import bisect
    from builder.bisect.trials.choice import TrialTest
    from builder.build.doctor import doctor
    from builder.build.entry import build
    from builder.build.lock import lock
    from builder.gate.entry import smoke
    from builder.quantize.entry import quantize
    from builder.quantize.repair import quantize_repair
    from builder.rebase.patch_changes import patch_edit, patch_import, patch_save
    from builder.rebase.patch_status import patch_status, prove
    from builder.recipe.workspace import init
    from builder.release.differences import diff
    from builder.release.entry import promote, publish_check
    from builder.release.entry import publish_image as publish
    from builder.release.verify import verify_image as verify
    from builder.runners.workers import Where
    from builder.shipping.entry import ship
    from builder.sources.opened_recipe import Recipe, open_recipe
    from builder.sources.opened_recipe import recover_workspace as recover
    from builder.support.cache_trim import clean
    from builder.support.context import Context
    from builder.support.progress import Progress
    from builder.tables.entry import moe_check, moe_coverage, moe_fallbacks, moe_merge, moe_tune
    from builder.tuning.check import tables_check, tables_merge
    from builder.tuning.coverage import tables_coverage, tables_fallbacks
    from builder.tuning.find import tables_find
    from builder.tuning.tune import tables_add, tables_tune
    from builder.upgrade.entry import rebase, rebase_abort, rebase_continue, rebase_forget

_HOMES = {
    "Context": "support.context:Context",
    "Progress": "support.progress:Progress",
    "Recipe": "sources.opened_recipe:Recipe",
    "TrialTest": "bisect.trials.choice:TrialTest",
    "Where": "runners.workers:Where",
    "open_recipe": "sources.opened_recipe:open_recipe",
    "init": "recipe.workspace:init",
    "doctor": "build.doctor:doctor",
    "lock": "build.lock:lock",
    "build": "build.entry:build",
    "patch_status": "rebase.patch_status:patch_status",
    "patch_edit": "rebase.patch_changes:patch_edit",
    "patch_save": "rebase.patch_changes:patch_save",
    "patch_import": "rebase.patch_changes:patch_import",
    "prove": "rebase.patch_status:prove",
    "rebase": "upgrade.entry:rebase",
    "rebase_continue": "upgrade.entry:rebase_continue",
    "rebase_abort": "upgrade.entry:rebase_abort",
    "rebase_forget": "upgrade.entry:rebase_forget",
    "audit": "audit.entry:audit",
    "new": "audit.entry:new",
    "quantize": "quantize.entry:quantize",
    "quantize_repair": "quantize.repair:quantize_repair",
    "moe_check": "tables.entry:moe_check",
    "moe_merge": "tables.entry:moe_merge",
    "moe_coverage": "tables.entry:moe_coverage",
    "moe_fallbacks": "tables.entry:moe_fallbacks",
    "moe_tune": "tables.entry:moe_tune",
    "tables_add": "tuning.tune:tables_add",
    "tables_check": "tuning.check:tables_check",
    "tables_coverage": "tuning.coverage:tables_coverage",
    "tables_fallbacks": "tuning.coverage:tables_fallbacks",
    "tables_find": "tuning.find:tables_find",
    "tables_merge": "tuning.check:tables_merge",
    "tables_tune": "tuning.tune:tables_tune",
    "smoke": "gate.entry:smoke",
    "bench": "bench.speed:bench",
    "evaluate": "bench.accuracy:measure_accuracy",
    "compare": "bench.compare:compare_reports",
    "publish": "release.entry:publish_image",
    "ship": "shipping.entry:ship",
    "publish_check": "release.entry:publish_check",
    "promote": "release.entry:promote",
    "verify": "release.verify:verify_image",
    "diff": "release.differences:diff",
    "bisect": "bisect.entry:bisect",
    "recover": "sources.opened_recipe:recover_workspace",
    "clean": "support.cache_trim:clean",
}
__all__ = [
    "BadInput",
    "CheckFailed",
    "Context",
    "DayzeroError",
    "FailureNotAttached",
    "NotFound",
    "Progress",
    "Recipe",
    "TrialTest",
    "Unavailable",
    "Where",
    "audit",
    "bench",
    "bisect",
    "build",
    "clean",
    "compare",
    "diff",
    "doctor",
    "evaluate",
    "init",
    "lock",
    "moe_check",
    "moe_coverage",
    "moe_fallbacks",
    "moe_merge",
    "moe_tune",
    "new",
    "open_recipe",
    "patch_edit",
    "patch_import",
    "patch_save",
    "patch_status",
    "promote",
    "prove",
    "publish",
    "publish_check",
    "quantize",
    "quantize_repair",
    "rebase",
    "rebase_abort",
    "rebase_continue",
    "rebase_forget",
    "recover",
    "ship",
    "smoke",
    "tables_add",
    "tables_check",
    "tables_coverage",
    "tables_fallbacks",
    "tables_find",
    "tables_merge",
    "tables_tune",
    "verify",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return resolve_name(f"builder.{_HOMES[name]}")

    def __dir__() -> list[str]:
        return __all__
