"""The stages that both build methods share, each adding its row to the report."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from builder.image.build.results import Build, Missing, PatchFacts
from builder.image.contents.kind import BuildInputs
from builder.image.environment import added_variables
from builder.image.labels import labels_for
from builder.image.layer_files import ContentItem, record_of_items
from builder.image.requirements.record import label_of, requirements_of_recipe
from builder.oci.model import Image
from builder.patches.patched_tree import PatchedTree, apply_series
from builder.patches.reach import reach_of
from builder.patches.series import load_series
from builder.patches.series_inputs import folders_of_package_patches
from builder.recipe.lock import LockedSource
from builder.recipe.python_section import python_section
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.remotes import resolve_ref
from builder.support.errors import CheckFailed, Unavailable
from builder.support.files import sha256
from builder.support.shorten import counted
from builder.tables.kinds import MOE
from builder.tables.loading import LoadedTable, tables_in_reach
from builder.tables.lookup import required_keys
from builder.tables.rules import JUNE_2026_RULES, LookupRules

_HOW_FETCHED = {"wheel": "its wheel", "git": "git", "image": "the image", "folder": "the folder as it stands"}


@contextmanager
def optional(build: Build, what: str, allowed: bool) -> Iterator[None]:
    """Under --partial, record what is out of reach and go on."""
    try:
        yield
    except Unavailable as error:
        if not allowed:
            raise Unavailable(
                f"{what} is out of reach: {error.message}",
                details=error.details,
                hint=error.hint or "check the network; `dayzero build --partial` goes as far as this machine allows",
            ) from error
        build.missing.append(Missing(what, error.message))


def patch_upstream(inputs: Inputs, name: str, build: Build, *, whole: bool = False) -> PatchedTree | None:
    """The patched tree; None for an aiter that a layer has no need to fetch."""
    manifest = inputs.manifest
    series = load_series(manifest.series[name])
    if not series.patches and name != "sglang" and not (whole and name in manifest.pins):
        return None
    tree = inputs.tree(name, whole=whole)
    at_commit = f" ({tree.commit[:12]})" if tree.commit and not tree.commit.startswith(tree.label) else ""
    build.add(name, "ok", f"{tree.label}{at_commit}, from {_HOW_FETCHED[tree.kind]}")
    build.facts.setdefault("sources", {})[name] = {
        "used": tree.kind,
        "commit": tree.commit,
        "version": tree.version,
    }

    patched = apply_series(tree, series.chosen(manifest.gpu, tree.version))
    notes = []
    names = []
    for applied in patched.applied:
        unused = [] if whole else [path for path in applied.paths if reach_of(tree.upstream, path) == "inert"]
        if unused:
            notes.append(f"{applied.patch.name} (not in the image: {', '.join(unused)})")
        else:
            names.append(applied.patch.name)
        record: PatchFacts = {
            "upstream": name,
            "name": applied.patch.name,
            "sha256": sha256(applied.patch.text),
            "left_out": unused,
        }
        build.facts.setdefault("patches", []).append(record)
    for patch in series.patches:
        if reason := series.why_not(patch, manifest.gpu, tree.version):
            notes.append(f"{patch.name} is left out: {reason}")
    notes += [f"{file} is left out: the series file does not list it" for file in series.unlisted]
    build.add("patches", "ok", f"{len(patched.applied)} applied to {name}", *notes, routine=names)
    return patched


def patch_packages(inputs: Inputs, build: Build, partial: bool) -> dict[str, PatchedTree]:
    """A folder of patches/ that the manifest does not name may be something else than a package's series."""
    manifest = inputs.manifest
    patched = {}
    is_named = python_section(manifest.sections).patches is not None
    for name in folders_of_package_patches(manifest):
        with optional(build, f"the package {name}", partial):
            if not is_named and inputs.package_tree(name) is None:
                build.add("patches", "warning", f"patches/{name} is not applied: the image has no package of that name")
            elif tree := patch_upstream(inputs, name, build):
                patched[name] = tree
    return patched


def run_proofs(inputs: Inputs, patched: Mapping[str, PatchedTree], build: Build, wanted: bool) -> None:
    """Run the proofs that this machine is ready for. One that fails with its patch fails the build."""
    if not wanted:
        build.facts["proofs"] = []
        build.add("proofs", "not-run", "left out by --no-proofs")
        return
    from builder.dryrun.proving import prover_for

    prover = prover_for(inputs, set_up=False)
    proofs = [proof for tree in patched.values() for proof in prover.prove(tree)]
    if failed := [f"{proof.patch}: {proof.after.evidence}" for proof in proofs if proof.after.verdict == "fail"]:
        raise CheckFailed(
            "a fault is still there with the patches applied", details=failed, hint="fix the patch, or its proof"
        )
    build.facts["proofs"] = [proof.to_json() for proof in proofs]
    shown = []
    not_shown = []
    for proof in proofs:
        line = f"{proof.patch}: {proof.in_words()}"
        if proof.before.verdict == "fail" and proof.after.verdict == "pass":
            shown.append(line)
        else:
            not_shown.append(line)
    if proofs:
        summary = f"{len(shown)} of {len(proofs)} fail without their patch and pass with it"
        build.add("proofs", "warning" if not_shown else "ok", summary, *not_shown, routine=shown)


def pinned_commits(inputs: Inputs) -> dict[str, str | None]:
    return {name: source.commit for name, source in inputs.lock.sources.items()}


def resolve_moving_refs(inputs: Inputs) -> None:
    """Lock the commit of a ref whose source was not fetched, so that the base can be checked against it."""
    for name, source in inputs.lock.sources.items():
        pin = inputs.manifest.pins[name]
        if source.commit is None and pin.ref and not pin.release:
            inputs.lock = inputs.lock.with_source(
                name, LockedSource(source.asked, resolve_ref(pin.git, pin.ref, inputs.context))
            )


def load_tables(inputs: Inputs, build: Build, partial: bool) -> list[LoadedTable]:
    tables, out_of_reach = tables_in_reach(inputs)
    for pin, error in out_of_reach:
        what = "MoE table" if pin.kind == MOE.name else "table"
        with optional(build, f"the tuned {what} {pin.name}", partial):
            raise error
    return tables


def labels_of(
    build: Build,
    build_inputs: BuildInputs,
    items: Sequence[ContentItem],
    commits: Mapping[str, str | None],
    missing: Sequence[str],
) -> dict[str, str]:
    base = build.facts["base"]
    labels = labels_for(
        build.manifest,
        kind=build.kind,
        method=build.method,
        commits=commits,
        patches=record_of_items(items)["patches"],
        tables=[loaded.describe() for loaded in build_inputs.tables],
        base_digest=base["digest"] if base else None,
        missing=missing,
    )
    return labels | requirements_label(build, build_inputs.baked.rules if build_inputs.baked else None)


def requirements_label(build: Build, rules: LookupRules | None) -> dict[str, str]:
    """The label that says what a release must show. `rules` are those of the image's aiter, if they could be read."""
    keys = required_keys(build.manifest, rules or JUNE_2026_RULES)
    requirements = requirements_of_recipe(build.manifest, keys, "read" if rules else "assumed")
    build.facts["accepted"] = requirements.accept.to_json()
    # A gate below depth 4 is always spelt out.
    details = replace(requirements.accept, untuned=(), findings=()).lines()
    accepted = replace(requirements.accept, depth=()).lines()
    if accepted:
        details.append(f"accepted: {counted(len(accepted), 'known gap')}; --verbose lists them")
    if names := [profile.name for profile in requirements.gated_profiles]:
        summary = f"a release needs {len(requirements.checks)} checks on {requirements.gpu}, for {', '.join(names)}"
        build.add("gate", "ok", summary, *details, routine=accepted)
    else:
        build.add("gate", "warning", "it cannot be released: it has no profile for a GPU", *details, routine=accepted)
    return label_of(requirements)


def variables_of(build: Build, sglang: PatchedTree, base: Image | None) -> dict[str, str]:
    added = added_variables(build.manifest, sglang, base.environment if base else {})
    for name, value in added.items():
        build.add("env", "ok", f"{name}={value}, so that a server starts without cargo and the network")
    return {**added, **build.manifest.env}
