"""Reading a manifest file: its keys, its parents and the rules between keys."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from builder.oci.reference import LocalReference, parse_reference
from builder.recipe.accept import accept_from
from builder.recipe.evaluation import Evaluation, Requirement
from builder.recipe.gpu_models import gpu_named
from builder.recipe.manifest import CHAT_CHECK, GATED_DEPTH, Limits, Manifest, MoeShape, Pin, SeriesChoice, TablePin
from builder.recipe.manifest_format import MANIFEST_FORMAT, ManifestFile
from builder.recipe.python_section import check_packages, patch_folders, python_section
from builder.recipe.quantize_section import QuantizeSettings
from builder.recipe.shipped import CHECKS_FOLDER, check_files
from builder.recipe.toml_files import read_toml
from builder.recipe.upstreams import MOE_KIND, UPSTREAMS, Upstream
from builder.runners.server.profile import Profile, Speculation
from builder.support.errors import BadInput
from builder.support.files import stays_inside
from builder.support.formats import as_written
from builder.support.plugins import CONTENT_KINDS, content_kind
from builder.support.secrets import holds_a_secret, is_secret, secret_flag_in
from builder.support.suggest import did_you_mean

MAX_EXTENDS_DEPTH = 16
# These name one source together, so a child that sets any of them inherits none.
PIN_KEYS = ("commit", "ref", "release", "path", "image", "from_base", "version")
# For each key of [smoke] that sets a limit: its field, and how many of the key's units make one of the field's.
LIMIT_KEYS = {
    "long_context": ("long_context_words", 1),
    "max_step_ms": ("max_step_seconds", 1000),
    "soak_seconds": ("soak_seconds", 1),
    "soak_clients": ("soak_clients", 1),
    "deep_acceptance": ("deep_acceptance", 1),
}


def _every_series(data: dict[str, Any], path: Path, workspace_root: Path) -> dict[str, SeriesChoice]:
    """Of the two upstreams, and of installed packages."""
    series = {name: _series(name, data[name], path, workspace_root) for name in UPSTREAMS}
    python = python_section(data)
    check_packages(python, path)
    for name, folder in patch_folders(python, path, workspace_root).items():
        if all(choice.folder != folder for choice in series.values()):
            series[name] = SeriesChoice(folder)
    return series


def _tables(data: dict[str, Any], path: Path) -> tuple[TablePin, ...]:
    tables = []
    for index, entry in enumerate(data.get("moe", {}).get("tables", ())):
        tables.append(_table(entry, path, f"moe.tables[{index}].", MOE_KIND))
    for index, entry in enumerate(data.get("tables", ())):
        tables.append(_table(entry, path, f"tables[{index}].", entry.get("kind")))
    return tuple(tables)


def load_manifest(path: Path, workspace_root: Path) -> Manifest:
    chain = _read_chain(path, workspace_root)
    data: dict[str, Any] = {}
    for _, own in reversed(chain):
        if own.get("gpu", data.get("gpu")) != data.get("gpu"):
            data.pop("compute_units", None)  # they were the other GPU's
        data = _merge(data, own)
    _require(data, path, "", "model", "gpu", "sglang", "aiter", "base")
    _require(data["base"], path, "base.", "image")
    gpu = gpu_named(data["gpu"], f"{path}: gpu")
    moe = data.get("moe", {})
    profiles = {name: _profile(name, entry, path) for name, entry in data.get("profiles", {}).items()}
    if "shape" in moe:
        _require(moe["shape"], path, "moe.shape.", "model_dim", "inter_dim", "experts", "topk", "quant")
    smoke = data.get("smoke", {})
    source_build = data.get("source_build", {})
    manifest = Manifest(
        name=path.stem,
        path=path,
        parents=tuple(parent for parent, _ in chain[1:]),
        model=data["model"],
        weights={model: value.lower() for model, value in data.get("weights", {}).items()},
        gpu=gpu.architecture,
        gpu_name=data["gpu"].lower(),
        compute_units=data.get("compute_units", gpu.compute_units),
        pins={name: _pin(upstream, data[name], path) for name, upstream in UPSTREAMS.items()},
        series=_every_series(data, path, workspace_root),
        proofs=workspace_root / "patches" / "proofs",
        base=data["base"]["image"],
        package_paths={n: data["base"][f"{n}_path"].rstrip("/") for n in UPSTREAMS if f"{n}_path" in data["base"]},
        source_base=source_build.get("base"),
        source_packages=tuple(source_build.get("packages", ())),
        env=data.get("env", {}),
        profiles=profiles,
        moe_shape=MoeShape(**moe["shape"]) if "shape" in moe else None,
        tables=_tables(data, path),
        required_tokens={name: tuple(tokens) for name, tokens in moe.get("require", {}).items()},
        smoke_skip=tuple(smoke.get("skip", ())),
        log_signatures=(Path(smoke["signatures"]),) if smoke.get("signatures") else (),
        limits=with_limits(Limits(), smoke),
        accept=accept_from(data.get("accept", {}), path),
        gpu_checks=workspace_root / CHECKS_FOLDER,
        sections={name: data[name] for name in CONTENT_KINDS if name in data},
        overlays=frozenset(name for name in UPSTREAMS if data[name].get("overlay")),
        evaluation=_evaluation(data["eval"], profiles, path) if "eval" in data else None,
        quantize=_quantize(data["quantize"]) if "quantize" in data else None,
    )
    _check_skips(manifest)
    _check_accepted_depths(manifest)
    _check_moe(manifest)
    return manifest


def with_limits(limits: Limits, given: Mapping[str, Any]) -> Limits:
    """`given` has the keys of [smoke], which are also the names of the flags of `smoke`."""
    for key, (name, units) in LIMIT_KEYS.items():
        if given.get(key) is not None:
            limits = replace(limits, **{name: given[key] if units == 1 else given[key] / units})
    return limits


def _read_chain(path: Path, workspace_root: Path) -> list[tuple[Path, dict[str, Any]]]:
    """The manifest, then each one that it extends."""
    chain: list[tuple[Path, dict[str, Any]]] = []
    while True:
        data = read_toml(path)
        if isinstance(data.get("format"), int) and data["format"] > MANIFEST_FORMAT:
            raise BadInput(
                f"{path} has format {data['format']}; this dayzero reads {MANIFEST_FORMAT}",
                hint="upgrade dayzero",
            )
        _refuse_secrets(data, path, "")  # first, since the schema's errors show the value
        sections = _take_sections(data, path, workspace_root)
        as_written(data, ManifestFile, path)
        accept_from(data.get("accept", {}), path)  # so that an error names this file, and not a child
        _anchor_paths(data, path)
        chain.append((path, data | sections))
        if "extends" not in data:
            return chain
        name = data["extends"] if data["extends"].endswith(".toml") else f"{data['extends']}.toml"
        folders = (path.parent, workspace_root / "manifests")
        parent = next((folder / name for folder in folders if os.path.isfile(folder / name)), None)
        if parent is None:
            known = {file.stem for folder in folders for file in folder.glob("*.toml")} - {path.stem}
            raise BadInput(f"{path}: extends names {name}, which is not there", hint=did_you_mean(name[:-5], known))
        if any(parent.samefile(seen) for seen, _ in chain) or len(chain) == MAX_EXTENDS_DEPTH:
            raise BadInput(
                f"{path}: extends forms a cycle, or over {MAX_EXTENDS_DEPTH} manifests deep",
                details=[" -> ".join(file.name for file in [*(seen for seen, _ in chain), parent])],
                hint="remove one extends",
            )
        path = Path(os.path.normpath(parent))


def _take_sections(data: dict[str, Any], path: Path, workspace_root: Path) -> dict[str, Any]:
    """Take out the settings of content kinds, each as the type that its kind declares."""

    def beside_the_manifest(kind: type, value: Any) -> Path:
        if kind is not Path or not isinstance(value, str):
            raise TypeError
        beside, from_the_root = (Path(_anchored(value, each)) for each in (path, workspace_root / path.name))
        return from_the_root if from_the_root.exists() and not beside.exists() else beside

    forms = {name: content_kind(name).settings for name in CONTENT_KINDS if name in data}
    return {
        name: as_written(data.pop(name), form, path, name, beside_the_manifest) for name, form in forms.items() if form
    }


def _check_skips(manifest: Manifest) -> None:
    known = [*check_files(manifest.gpu_checks), CHAT_CHECK] if manifest.smoke_skip else []
    for index, name in enumerate(manifest.smoke_skip):
        if name not in known:
            raise BadInput(
                f"{manifest.path}: smoke.skip[{index}] is {name!r}, but must be one of {', '.join(known)}",
                hint=did_you_mean(name, known),
            )


def _check_accepted_depths(manifest: Manifest) -> None:
    for index, entry in enumerate(manifest.accept.depth):
        where = f"{manifest.path}: accept.depth[{index}]"
        if entry.profile not in manifest.profiles:
            raise BadInput(f"{where} names no profile", hint=did_you_mean(entry.profile, manifest.profiles))
        speculation = manifest.profiles[entry.profile].speculation
        if speculation is None or speculation.steps >= GATED_DEPTH:
            raise BadInput(
                f"{where} is for a profile with 1 to {GATED_DEPTH - 1} draft steps, "
                f"and {entry.profile} has {speculation.steps if speculation else 'none'}",
                hint="remove the entry, or set the profile's steps to what its kernels can do",
            )


def _merge(parent: dict[str, Any], child: dict[str, Any]) -> dict[str, Any]:
    merged = dict(parent)
    for key, value in child.items():
        inherited = merged.get(key)
        if isinstance(value, dict) and isinstance(inherited, dict):
            if key in UPSTREAMS and not value.keys().isdisjoint(PIN_KEYS):
                inherited = {name: item for name, item in inherited.items() if name not in PIN_KEYS}
            value = _merge(inherited, value)
        merged[key] = value
    return merged


def _refuse_secrets(value: Any, path: Path, key: str) -> None:
    """Whatever a manifest says may end up in a label, a layer or the lock."""

    def refusal(what: str) -> BadInput:
        return BadInput(
            f"{path}: {what} looks like a secret, and would be written into the image",
            hint="pass it when the container starts (docker run -e), or use git's credential helper",
        )

    table, _, name = key.rpartition(".")
    if isinstance(value, dict):
        for inner, item in value.items():
            _refuse_secrets(item, path, f"{key}.{inner}".lstrip("."))
    elif isinstance(value, list):
        if name == "args" and (flag := secret_flag_in(list(map(str, value)))):
            raise refusal(f"the value of {flag} in {key}")
        for item in value:
            _refuse_secrets(item, path, key)
    elif is_secret(name, str(value)) if table.split(".")[-1] == "env" else holds_a_secret(str(value)):
        raise refusal(key)


def _anchored(text: str, manifest: Path) -> str:
    return os.path.normpath(manifest.parent / os.path.expanduser(text.replace("\\", "/")))


def _anchor_paths(data: dict[str, Any], path: Path) -> None:
    """Relative paths start at the manifest that holds them, not at one that extends it."""

    tables = [*data.get("moe", {}).get("tables", []), *data.get("tables", [])]
    upstreams = [data.get(name, {}) for name in UPSTREAMS]
    for entry in [*upstreams, *tables]:
        if "git" in entry and ":" not in entry["git"]:
            entry["git"] = _anchored(entry["git"], path)
    for entry, key in [
        *((entry, "path") for entry in upstreams),
        *((entry, "file") for entry in tables),
        (data.get("smoke", {}), "signatures"),
        (data.get("eval", {}), "data"),
        *((entry, "reference") for entry in data.get("eval", {}).get("require", ())),
    ]:
        if key in entry:
            entry[key] = _anchored(entry[key], path)
    source = data.get("quantize", {}).get("source", "")
    if source and (source.count("/") != 1 or source[0] in "./~" or (path.parent / source).exists()):  # no hub id
        data["quantize"]["source"] = _anchored(source, path)
    for section, key in [
        ("base", "image"),
        ("source_build", "base"),
        *((name, "image") for name in UPSTREAMS),
    ]:
        if key in data.get(section, {}):
            try:
                reference = parse_reference(data[section][key], path.parent)
            except BadInput as error:
                raise BadInput(f"{path}: {section}.{key}: {error.message}", hint=error.hint) from error
            if isinstance(reference, LocalReference):
                data[section][key] = str(reference)


def _require(table: dict[str, Any], path: Path, prefix: str, *keys: str) -> None:
    for key in keys:
        if key not in table:
            raise BadInput(f"{path}: {prefix}{key} is missing", hint="add it, or extend a manifest that has it")


def _pin(upstream: Upstream, entry: dict[str, Any], path: Path) -> Pin:
    name = upstream.name
    ways = [key for key in ("path", "image", "from_base") if entry.get(key)]
    ways += [key for key in ("commit", "ref", "release") if key in entry][:1]
    if len(ways) != 1:
        raise BadInput(
            f"{path}: [{name}] names {' and '.join(ways) or 'no source'}",
            hint=f"give {name} one source: commit, ref or release; or path; or image; or from_base = true",
        )
    return Pin(
        upstream,
        git=entry.get("git", upstream.git),
        commit=entry["commit"].lower() if "commit" in entry else None,
        ref=entry.get("ref"),
        release=entry.get("release"),
        path=Path(entry["path"]) if "path" in entry else None,
        image=entry.get("image"),
        from_base=entry.get("from_base", False),
        version=entry.get("version"),
    )


def _series(name: str, entry: dict[str, Any], path: Path, workspace_root: Path) -> SeriesChoice:
    folder = workspace_root / entry.get("patches", f"patches/{name}")
    # git keeps no empty folders, so the usual one may be absent; any other name could be a typo.
    if folder != workspace_root / "patches" / name and not folder.is_dir():
        raise BadInput(
            f"{path}: {name}.patches names {folder}, which is not a folder",
            hint="give it from the workspace's root",
        )
    return SeriesChoice(folder, tuple(map(str, entry.get("skip_patches", ()))))


def _profile(name: str, entry: dict[str, Any], path: Path) -> Profile:
    spec = entry.get("speculation", {"steps": 0})
    if spec.get("steps") != 0:  # zero steps lets a child turn inherited speculation off
        _require(spec, path, f"profiles.{name}.speculation.", "steps", "topk", "draft_tokens")
    profile = Profile(
        name,
        tp=entry.get("tp", 1),
        dp=entry.get("dp", 1),
        ep=entry.get("ep", 1),
        speculation=Speculation(**spec) if spec["steps"] else None,
        args=tuple(entry.get("args", ())),
        env=entry.get("env", {}),
    )
    if profile.tp % profile.ep:
        raise BadInput(f"{path}: profiles.{name}.ep does not divide tp", hint=f"choose a divisor of {profile.tp}")
    return profile


def _evaluation(entry: dict[str, Any], profiles: Mapping[str, Profile], path: Path) -> Evaluation:
    if (name := entry.get("profile")) and name not in profiles:
        raise BadInput(f"{path}: eval.profile names no profile", hint=did_you_mean(name, profiles))
    data = Path(entry["data"]) if "data" in entry else None
    require = tuple(
        Requirement(**{**each, "reference": Path(each["reference"]) if "reference" in each else None})
        for each in entry.get("require", ())
    )
    asked = Evaluation(**{**entry, "tasks": tuple(entry.get("tasks", ())), "data": data, "require": require})
    asked.check(f"{path}: [eval]: ")
    return asked


def _quantize(entry: dict[str, Any]) -> QuantizeSettings:
    return QuantizeSettings(**{**entry, **{key: tuple(entry.get(key, ())) for key in ("exclude", "include")}})


def _table(entry: dict[str, Any], path: Path, prefix: str, kind: str | None) -> TablePin:
    options: dict[str, Any] = {key: tuple(entry.get(key, ())) for key in ("drop_tags", "drop_rows")}
    options |= {"kind": kind, "rebuild": entry.get("rebuild", False)}
    pinned = ("git", "commit", "path", "sha256")
    if "file" in entry:
        if not entry.keys().isdisjoint(pinned):
            raise BadInput(
                f"{path}: {prefix}file is given together with a pin", hint=f"give file, or {', '.join(pinned)}"
            )
        file = Path(entry["file"])
        return TablePin(file.name, file, None, None, None, None, **options)
    _require(entry, path, prefix, *pinned)
    if not stays_inside(entry["path"]):
        raise BadInput(f"{path}: {prefix}path leaves the repository", hint="give it from the repository's root")
    name = entry["path"].rsplit("/", 1)[-1]
    return TablePin(
        name, None, entry["git"], entry["commit"].lower(), entry["path"], entry["sha256"].lower(), **options
    )


def _check_moe(manifest: Manifest) -> None:
    path = manifest.path
    shape = manifest.moe_shape
    for name in manifest.required_tokens:
        if name not in manifest.profiles:
            raise BadInput(f"{path}: moe.require.{name} names no profile", hint=did_you_mean(name, manifest.profiles))
        if shape is None:
            raise BadInput(f"{path}: moe.require needs moe.shape", hint="describe the model's MoE layer in [moe.shape]")
    for profile in manifest.profiles.values():
        if shape and (shape.inter_dim % (profile.tp // profile.ep) or shape.experts % profile.ep):
            raise BadInput(
                f"{path}: profiles.{profile.name} ({profile.layout}) does not divide moe.shape evenly",
                hint="ep must divide experts, and tp / ep must divide inter_dim",
            )
    for env in [manifest.env, *(profile.env for profile in manifest.profiles.values())]:
        if any(pin.kind == MOE_KIND for pin in manifest.tables) and "AITER_CONFIG_FMOE" in env:
            raise BadInput(
                f"{path}: AITER_CONFIG_FMOE would hide the baked tables and aiter's own",
                hint="remove it, and list the table under [[moe.tables]]",
            )
