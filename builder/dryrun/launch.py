"""`launch-args`: variables that this sglang does not read, switches for benchmarks, and files that the image will not have."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import PurePosixPath

from builder.dryrun.findings import Finding
from builder.dryrun.record import DryRun
from builder.dryrun.runner import DryRunner, paths_in
from builder.dryrun.simulator.events import ChatTemplateNamed, DeprecationLogged, FilesFound
from builder.runners.server.benchmark_switches import CONSEQUENCE, faking_variables, switches_in

_VARIABLE = re.compile(rb"\bSGLANG_\w+")
_UPSTREAMS_CHECKOUTS = "/sgl-workspace/"
# What the server writes to, or makes by itself.
_OUTPUT_FLAG = re.compile(r"--[\w-]*(dir|folder|output|log|dump|storage|cache)[\w-]*")


def _variables_read(runner: DryRunner) -> set[str]:
    source = runner.source
    cache = runner.context.cache
    if source.identity and (known := cache.recall("variables", source.identity)) is not None:
        return set(known)
    top = source.tree.package_folder
    package = source.tree.upstream.package
    paths = {f"{package}/{file.relative_to(top)}" for file in top.rglob("*.py")} | set(source.changes)
    states = filter(None, map(source.read, paths))
    names = {name.decode() for state in states for name in _VARIABLE.findall(state.data)}
    if source.identity:
        cache.remember("variables", source.identity, sorted(names))
    return names


def _flag_of(path: str, words: tuple[str, ...]) -> str:
    place = next(place for place, word in enumerate(words) if word == path or word.endswith(f"={path}"))
    flags = [word.partition("=")[0] for word in words[: place + 1] if word.startswith("--")]
    return flags[-1] if flags else ""


def _lacking_files(run: DryRun, runner: DryRunner, unchecked: list[str]) -> Iterator[tuple[str, str]]:
    profile = run.profile
    template = run.last(ChatTemplateNamed)
    if template and not template.is_built_in and template.name not in paths_in(profile):
        yield "--chat-template", template.name
    for path in paths_in(profile):
        flag = _flag_of(path, profile.args)
        if _OUTPUT_FLAG.fullmatch(flag) or PurePosixPath(path).is_relative_to(runner.manifest.model):
            continue
        if runner.place.holds_the_sources:
            if (found := run.last(FilesFound)) and path not in found.present:
                yield flag, path
        elif any(PurePosixPath(place).is_relative_to(path) for place in runner.own.files):
            continue
        elif path.startswith(_UPSTREAMS_CHECKOUTS):
            unchecked.append(f"{profile.name}: whether the base has {path}; `audit --image` looks")
        else:
            yield flag, path


def launch_findings(run: DryRun, runner: DryRunner, unchecked: list[str]) -> Iterator[Finding]:
    profile = run.profile
    file = str(runner.manifest.path)
    facts = {"profile": run.profile.name}
    for name in {**runner.manifest.env, **profile.env}:
        if name.startswith("SGLANG_") and name not in (known := _variables_read(runner)):
            yield Finding(
                "launch-args",
                file,
                1,
                f"{profile.name}: sglang {runner.source.tree.label} does not read {name}",
                "the setting is ignored, with no error",
                "remove it, or set what took its place"
                + "".join(f"; perhaps {n}" for n in get_close_matches(name, known, 1, 0.8)),
                {**facts, "variable": name},
                severity="slow",
            )
    for switch in [*faking_variables(runner.manifest.env), *switches_in(profile)]:
        message = f"{profile.name}: {switch} is for benchmarks, and a build refuses it"
        yield Finding("launch-args", file, 1, message, CONSEQUENCE, "remove it", {**facts, "switch": switch})
    for flag, path in _lacking_files(run, runner, unchecked):
        yield Finding(
            "launch-args",
            file,
            1,
            f"{profile.name}: {flag} names {path}, which the recipe does not put into the image",
            "the server does not start",
            "correct the name, or add the file under [[files]]; if the base has the file or it is mounted, say so under [[accept.findings]]",
            {**facts, "path": path},
            stops="start",
        )


def launch_notes(run: DryRun, runner: DryRunner) -> list[str]:
    """sglang's own warnings about something that this profile sets."""
    flags = [word.partition("=")[0] for word in run.profile.args if word.startswith("--")]
    ours = [*flags, *runner.manifest.env, *run.profile.env]
    texts = [re.sub(r"\x1b\[\d*m|^\[.*?\] |^\S+\.py:\d+: ", "", event.text) for event in run.all(DeprecationLogged)]
    about_ours = [text for text in texts if any(re.search(rf"{re.escape(name)}(?![\w-])", text) for name in ours)]
    return [f"{run.profile.name}: sglang warns: {text}" for text in dict.fromkeys(about_ours)]
