import argparse
import shlex

from builder import api
from builder.cli.options import REF_HELP, add_common, given, open_recipe
from builder.cli.output import Outcome, columns, exit_code_of
from builder.image.build.results import Build
from builder.runners.container_settings import docker_run_options


def _docker_run() -> str:
    return (
        f"docker run --rm {' '.join(docker_run_options())}"
        " -p 127.0.0.1:30000:30000 -e HF_HUB_OFFLINE=1"
        ' --mount "type=bind,src=$HOME/.cache/huggingface/hub,dst=/root/.cache/huggingface/hub,readonly"'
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
        "--overlay", action="store_true", help="lay that source, or the recipe's sglang, over a base that holds another"
    )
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
    add("--no-dry-run", action="store_true", help="do not dry-run the profiles")
    add("--smoke", action="store_true", help="go on to the quick gate, as far as this machine can run it")
    add("--locked", action="store_true", help="fail instead of adding anything to the lock")
    add("-v", "--verbose", action="store_true", help="also list each patch, proof and accepted gap")
    add_common(parser, run)


def run(args: argparse.Namespace) -> Outcome:
    as_named = (
        "method",
        "base",
        "sglang",
        "aiter",
        "layer_only",
        "partial",
        "out",
        "push",
        "load",
        "engine",
        "smoke",
        "locked",
        "overlay",
    )
    build = api.build(
        open_recipe(args, args.source), proofs=not args.no_proofs, dry_run=not args.no_dry_run, **given(args, *as_named)
    )
    lines = [*_table(build, args.verbose), "", *_ending(build, args)]
    return Outcome(build.to_json(), lines, exit_code_of(build.verdict, build.not_attached))


def _table(build: Build, verbose: bool) -> list[str]:
    rows = []
    for stage in build.stages:
        rows.append((stage.name, stage.status.replace("-", " "), stage.summary))
        details = (*stage.details, *stage.routine) if verbose else stage.details
        rows += [("", "", f"  {detail}") for detail in details]
    return columns(rows)


def _same_command(args: argparse.Namespace) -> str:
    words = ["dayzero", "build"]
    if manifest := args.manifest_option or args.manifest:
        words.append(manifest)
    if args.method == "source":
        words += ["--method", "source"]
    for option in ("workspace", "base", "sglang", "aiter", "out", "push"):
        if value := getattr(args, option):
            words += [f"--{option}", value]
    if args.overlay:
        words.append("--overlay")
    return shlex.join(words)


def _ending(build: Build, args: argparse.Namespace) -> list[str]:
    lines = [f"digest: {build.digest}" if build.digest else f"image id: {build.facts['image_id']}"]
    name = build.loaded or build.pushed
    if build.kind != "complete":
        is_runnable = build.kind != "layer-only"
        lines.append("This image is incomplete." if is_runnable else "This is a layer-only image: it cannot run.")
        lines += [f"missing: {entry.what}: {entry.why}" for entry in build.missing]
        where = ", where those are in reach" if build.missing else ""
        lines.append(f"to complete it{where}: {_same_command(args)}")
    elif not name:
        lines.append(f"next: {_same_command(args)} --load")
    elif build.manifest.profiles:
        lines.append(f"next: {_docker_run()} --entrypoint /dayzero/serve {name} {next(iter(build.manifest.profiles))}")
    return lines
