"""dayzero as a library: a function for each command. docs/reference/api.md is its manual.

Each function lives with its feature, and is imported when it is first used, so a program pays only for what it calls.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from builder.support.errors import BadInput, CheckFailed, DayzeroError, FailureNotAttached, NotFound, Unavailable

if TYPE_CHECKING:
    from builder.api.build_command import build
    from builder.audit.entry import audit
    from builder.bisect.entry import bisect
    from builder.bisect.trials.choice import TrialTest
    from builder.deploy.entry import deploy
    from builder.gate.entry import smoke
    from builder.image.build.doctor import doctor
    from builder.image.build.lock import lock
    from builder.measure.accuracy import measure_accuracy as evaluate
    from builder.measure.compare import compare_reports as compare
    from builder.measure.speed import bench
    from builder.new.entry import new
    from builder.patches.edit.commands import patch_edit, patch_import, patch_proof, patch_save
    from builder.quantize.entry import quantize
    from builder.quantize.repair import quantize_repair
    from builder.rebase.entry import rebase, rebase_abort, rebase_continue, rebase_forget
    from builder.rebase.patch_status import patch_status, prove
    from builder.recipe.sources.opened_recipe import Recipe, open_recipe
    from builder.recipe.sources.opened_recipe import recover_workspace as recover
    from builder.recipe.workspace import init
    from builder.release.differences import diff
    from builder.release.entry import promote, publish_check
    from builder.release.entry import publish_image as publish
    from builder.release.verify import verify_image as verify
    from builder.runners.workers import Where
    from builder.search.entry import search
    from builder.ship.entry import ship
    from builder.support.cache_trim import clean
    from builder.support.context import Context
    from builder.support.progress import Progress
    from builder.tune.check import tables_check, tables_merge
    from builder.tune.coverage import tables_coverage, tables_fallbacks
    from builder.tune.find import tables_find
    from builder.tune.moe import moe_check, moe_coverage, moe_fallbacks, moe_merge, moe_tune
    from builder.tune.tune import tables_add, tables_tune

_HOMES = {
    "Context": "support.context:Context",
    "Progress": "support.progress:Progress",
    "Recipe": "recipe.sources.opened_recipe:Recipe",
    "TrialTest": "bisect.trials.choice:TrialTest",
    "Where": "runners.workers:Where",
    "open_recipe": "recipe.sources.opened_recipe:open_recipe",
    "init": "recipe.workspace:init",
    "doctor": "image.build.doctor:doctor",
    "lock": "image.build.lock:lock",
    "build": "api.build_command:build",
    "patch_status": "rebase.patch_status:patch_status",
    "patch_edit": "patches.edit.commands:patch_edit",
    "patch_proof": "patches.edit.commands:patch_proof",
    "patch_save": "patches.edit.commands:patch_save",
    "patch_import": "patches.edit.commands:patch_import",
    "prove": "rebase.patch_status:prove",
    "rebase": "rebase.entry:rebase",
    "rebase_continue": "rebase.entry:rebase_continue",
    "rebase_abort": "rebase.entry:rebase_abort",
    "rebase_forget": "rebase.entry:rebase_forget",
    "audit": "audit.entry:audit",
    "new": "new.entry:new",
    "quantize": "quantize.entry:quantize",
    "quantize_repair": "quantize.repair:quantize_repair",
    "moe_check": "tune.moe:moe_check",
    "moe_merge": "tune.moe:moe_merge",
    "moe_coverage": "tune.moe:moe_coverage",
    "moe_fallbacks": "tune.moe:moe_fallbacks",
    "moe_tune": "tune.moe:moe_tune",
    "tables_add": "tune.tune:tables_add",
    "tables_check": "tune.check:tables_check",
    "tables_coverage": "tune.coverage:tables_coverage",
    "tables_fallbacks": "tune.coverage:tables_fallbacks",
    "tables_find": "tune.find:tables_find",
    "tables_merge": "tune.check:tables_merge",
    "tables_tune": "tune.tune:tables_tune",
    "smoke": "gate.entry:smoke",
    "bench": "measure.speed:bench",
    "search": "search.entry:search",
    "evaluate": "measure.accuracy:measure_accuracy",
    "compare": "measure.compare:compare_reports",
    "publish": "release.entry:publish_image",
    "ship": "ship.entry:ship",
    "publish_check": "release.entry:publish_check",
    "promote": "release.entry:promote",
    "verify": "release.verify:verify_image",
    "deploy": "deploy.entry:deploy",
    "diff": "release.differences:diff",
    "bisect": "bisect.entry:bisect",
    "recover": "recipe.sources.opened_recipe:recover_workspace",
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
    "deploy",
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
    "patch_proof",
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
    "search",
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
