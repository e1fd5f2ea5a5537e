"""Telling, by what it holds, whether a folder of weights is the recipe's model."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from builder.recipe.sources import hub, weight_hashes
from builder.recipe.sources.weight_hashes import ANSWER, REQUEST, WEIGHTS, FolderHashes, hash_folder
from builder.runners.interface import Job, Runner, last_lines
from builder.runners.server.command import is_folder_path
from builder.runners.server.profile import Profile
from builder.runners.targets import site_of
from builder.runners.workers import Pool, Worker
from builder.support.context import Context
from builder.support.errors import BadInput, Unavailable
from builder.support.files import content_key, readable_json
from builder.support.parallel import in_parallel
from builder.support.shorten import first_names

# A server starts without these, and then behaves otherwise.
_NOT_TO_BE_LEFT_OUT = ("config.json", "generation_config.json", "hf_quant_config.json", "chat_template.jinja")
_PARALLEL_REQUESTS = 8
_SHOWN = 3


class NamesAModel(Protocol):
    """A manifest, or the record in an image."""

    @property
    def model(self) -> str: ...

    @property
    def weights_sha256(self) -> str | None: ...

    @property
    def profiles(self) -> Mapping[str, Profile]: ...


class Weights(Struct, frozen=True, omit_defaults=True):
    """What a run served, as its report records it."""

    model: str | None  # None for a folder that is not known to be the recipe's model
    folder: str | None = None
    sha256: str | None = None  # of the hashes of its files
    matches: str | None = None  # what it was held against
    why_not: str | None = None


def _by_a_job(folder: Path, known: object, runner: Runner, context: Context) -> FolderHashes:
    with context.cache.scratch() as scratch:
        (scratch / REQUEST).write_bytes(readable_json(known))
        command = ["python3", "-c", Path(weight_hashes.__file__).read_text(), str(folder)]
        job = Job(command, scratch, scratch / "log", reads=[folder], outputs=[ANSWER])
        with runner.start(job) as running:
            status = running.wait()
        if status != 0:
            raise BadInput(
                f"{folder} cannot be read on the node", details=last_lines(job.log, 2), hint="check the path"
            )
        hashes: FolderHashes = json.loads((scratch / ANSWER).read_bytes())
        return hashes


def _hashes_of(path: str, host: str | None, runner: Runner | None, context: Context) -> FolderHashes:
    """Without a runner, the folder is read here."""
    folder = Path(os.path.abspath(os.path.expanduser(path)))
    key = content_key(host, str(folder))
    known = context.cache.recall("weights", key) or {}
    with context.progress.task(f"hashing the weights in {folder}, once"):
        if runner:
            hashes = _by_a_job(folder, known, runner, context)
        elif folder.is_dir():
            hashes = hash_folder(folder, known)
        else:
            raise BadInput(f"there is no folder {folder} on this machine", hint="give the model's folder, or a hub id")
    context.cache.remember("weights", key, hashes["files"])
    return hashes


def _sha256_of(hashes: FolderHashes) -> str:
    return content_key({name: file["sha256"] for name, file in hashes["files"].items()})


def _unlike_the_hubs(hashes: FolderHashes, model: str, context: Context) -> list[str]:
    """The names of the files that differ."""
    files = hashes["files"]
    names = list(dict.fromkeys([*_NOT_TO_BE_LEFT_OUT, *files]))
    theirs = in_parallel(lambda name: hub.file_hash(model, name, context), names, _PARALLEL_REQUESTS)
    if theirs[0] is None:
        raise Unavailable(f"the hub has no config.json of {model}")
    differing = []
    for name, their_hash in zip(names, theirs, strict=True):
        ours = (files[name]["sha256"], files[name]["git_id"] or "") if name in files else (None,)
        if their_hash not in ours:
            differing.append(name)
    return differing


def _compare(hashes: FolderHashes, recipe: NamesAModel, context: Context) -> tuple[str, str | None]:
    """What the folder is held against, and how it differs from that."""
    sha256 = _sha256_of(hashes)
    if recipe.weights_sha256:
        return "[weights]", None if sha256 == recipe.weights_sha256 else "its hash is not the one under [weights]"
    if is_folder_path(recipe.model):
        if not os.path.isdir(os.path.expanduser(recipe.model)):
            return recipe.model, "that folder is not on this machine"
        is_same = sha256 == _sha256_of(_hashes_of(recipe.model, None, None, context))
        return recipe.model, None if is_same else "their files differ"
    revision = next(filter(None, (profile.value_of("--revision") for profile in recipe.profiles.values())), None)
    model = f"{recipe.model}@{revision}" if revision else recipe.model
    against = f"{model} on the hub"
    key = content_key(model, sha256)
    if context.cache.recall("hub-weights", key):
        return against, None
    try:
        differing = _unlike_the_hubs(hashes, model, context)
    except Unavailable as error:
        return against, f"it could not be compared: {error.message}"
    if differing:
        return against, f"it differs from the hub's in {first_names(differing, _SHOWN)}"
    context.cache.remember("hub-weights", key, True)
    return against, None


def identify_weights(
    model_path: str | None,
    recipe: NamesAModel,
    workers: Sequence[Worker],
    runner_on: Callable[[Worker], Runner],
    context: Context,
) -> Weights:
    """It uses no GPU. Each node that has a folder of its own is asked."""
    path = model_path or recipe.model
    if not is_folder_path(path) or (path == recipe.model and not recipe.weights_sha256):
        return Weights(path)

    def hash_on(worker: Worker) -> FolderHashes:
        site = site_of(worker)
        is_here = site.is_this_machine or (site.shares_files and os.path.isdir(os.path.expanduser(path)))
        return _hashes_of(path, worker.host, None if is_here else runner_on(worker), context)

    hashes, *others = (Pool([worker], context.progress).run([hash_on])[0] for worker in dict.fromkeys(workers))
    sha256 = _sha256_of(hashes)
    if any(_sha256_of(other) != sha256 for other in others):
        raise BadInput(f"{path} holds other files on one node than on another", hint="copy the same weights to each")
    if hashes["missing"] or not any(map(WEIGHTS.fullmatch, hashes["files"])):
        lacking = first_names(hashes["missing"], _SHOWN) or "weights"
        return Weights(None, path, sha256, why_not=f"{path} lacks {lacking}; finish its download")
    against, difference = _compare(hashes, recipe, context)
    if difference is None:
        return Weights(recipe.model, path, sha256, against)
    entry = f'{json.dumps(recipe.model)} = "{sha256}"'
    why_not = (
        f"{path} is not known to be {recipe.model}: {difference}. "
        f"If it is the model that you ship, put {entry} under [weights] in the manifest, and build again"
    )
    return Weights(None, path, sha256, why_not=why_not)
