import argparse
import os
import shlex
from dataclasses import replace
from pathlib import Path

from builder.cli.options import REF_HELP, Recipe, add_common, open_recipe
from builder.cli.output import Outcome, columns
from builder.errors import CheckFailed
from builder.oci.reference import LocalReference, parse_reference, parse_registry_reference
from builder.pipeline.build import build_image
from builder.pipeline.results import Build, BuildOptions
from builder.recipe.lock import Lock
from builder.sources.inputs import Inputs

DOCKER_RUN = (
    "docker run --rm --device /dev/kfd --device /dev/dri --group-add video --ipc host --security-opt seccomp=unconfined"
    " -p 30000:30000 -v ~/.cache/huggingface:/root/.cache/huggingface"
)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--method",
        choices=["layer", "source"],
        default="layer",
        help="append one layer (default), or compile from source",
    )
    add(
        "--base",
        metavar="REF",
        help="another base: registry/name:tag, oci:DIR, docker-archive:FILE or docker-daemon:NAME",
    )
    add("--sglang", metavar="REF", help=f"another sglang: {REF_HELP}")
    add("--aiter", metavar="REF", help="another aiter")
    add(
        "--source",
        choices=["auto", "git", "wheel"],
        default="auto",
        help="how to fetch a pinned sglang release",
    )
    add("--layer-only", action="store_true", help="make an image of our files alone, without the base")
    add("--partial", action="store_true", help="go as far as this machine allows, and say what is missing")
    add("--out", metavar="DIR", help="write a complete OCI layout here")
    add("--push", metavar="REF", help="send the image to a registry")
    add("--load", action="store_true", help="put the image into the local Docker or Podman")
    add("--engine", choices=["auto", "docker", "buildah"], default="auto", help="what runs a source build")
    add("--no-proofs", action="store_true", help="do not run the patches' proofs")
    add("--smoke", action="store_true", help="go on to the quick gate, as far as this machine can run it")
    add("--locked", action="store_true", help="fail instead of adding anything to the lock")
    add_common(parser, run)


def _inputs(recipe: Recipe, args: argparse.Namespace) -> Inputs:
    inputs = recipe.at(sglang=args.sglang, aiter=args.aiter)
    if args.base:
        reference = parse_reference(args.base)
        base = str(reference) if isinstance(reference, LocalReference) else args.base
        if args.method == "source":
            return inputs.with_manifest(replace(inputs.manifest, source_base=base))
        return inputs.varied(base=base)
    return inputs


def run(args: argparse.Namespace) -> Outcome:
    recipe = open_recipe(args, args.source)
    inputs = _inputs(recipe, args)
    options = BuildOptions(
        method=args.method,
        layer_only=args.layer_only,
        partial=args.partial,
        out=Path(os.path.abspath(args.out)) if args.out else None,
        push=parse_registry_reference(args.push) if args.push else None,
        load=args.load,
        proofs=not args.no_proofs,
        engine=args.engine,
    )
    is_the_recipe = inputs.manifest == recipe.manifest
    if args.locked:
        _require_locked(inputs.lock, recipe.lock_file.stored(), options)
    build = build_image(inputs, recipe.workspace, options)
    # A build with another base or source teaches the lock nothing about the manifest's own.
    if is_the_recipe and not args.locked and inputs.lock != recipe.inputs.lock and recipe.lock_file.save(inputs.lock):
        build.add("lock", "ok", f"updated {recipe.lock_file.path}")
    has_failed = args.smoke and _smoke(build, inputs) == "fail"
    return Outcome(
        build.to_json(), [*_table(build), "", *_ending(build, args)], CheckFailed.exit_code if has_failed else 0
    )


def _smoke(build: Build, inputs: Inputs) -> str:
    if build.kind == "layer-only" or not (build.layout or build.pushed):
        build.add("smoke", "not-run", "the quick GPU gate needs a runnable image with a digest")
        return "not-run"
    from builder.pipeline.smoking import SmokeOptions, run_smoke

    report = run_smoke(inputs, SmokeOptions(quick=True))
    build.facts["smoke"] = report.to_json()
    details = [f"{check.name}: {check.detail}" for check in report.checks if check.result != "pass"]
    build.add("smoke", "ok" if report.verdict == "pass" else report.verdict, "the quick GPU gate", *details)
    return report.verdict


def _require_locked(lock: Lock, stored: Lock | None, options: BuildOptions) -> None:
    unused = {
        "source_base.digest" if options.method == "layer" else "base.digest",
        *(["base.digest"] if options.layer_only else []),
    }
    open_values = [name for name in lock.unresolved if name not in unused]
    if stored != lock or open_values:
        details = [f"{name} is unresolved" for name in open_values]
        raise CheckFailed(
            "the lock does not cover this build, and --locked is set",
            details=details,
            hint="run: dayzero lock",
        )


def _table(build: Build) -> list[str]:
    rows = []
    for stage in build.stages:
        rows.append((stage.name, stage.status.replace("-", " "), stage.summary))
        rows += [("", "", f"  {detail}") for detail in stage.details]
    return columns(rows)


def _same_command(args: argparse.Namespace) -> str:
    words = ["dayzero", "build", *filter(None, [args.manifest_option or args.manifest])]
    words += ["--method", "source"] if args.method == "source" else []
    for option in ("workspace", "base", "sglang", "aiter", "out", "push"):
        words += [f"--{option}", getattr(args, option)] if getattr(args, option) else []
    return shlex.join(words)


def _ending(build: Build, args: argparse.Namespace) -> list[str]:
    lines = [f"digest: {build.digest}" if build.digest else f"image id: {build.facts['image_id']}"]
    if build.kind != "complete":
        lines.append(
            "This is a layer-only image: it cannot run." if build.kind == "layer-only" else "This image is incomplete."
        )
        lines += [f"missing: {entry.what}: {entry.why}" for entry in build.missing]
        return [
            *lines,
            f"to complete it{', where those are in reach' if build.missing else ''}: {_same_command(args)}",
        ]
    if (name := build.loaded or build.pushed) and build.manifest.profiles:
        return [
            *lines,
            f"next: {DOCKER_RUN} --entrypoint /dayzero/serve {name} {next(iter(build.manifest.profiles))}",
        ]
    return lines if name else [*lines, f"next: {_same_command(args)} --load"]
