"""The output while it is being made: a folder beside the final one, which takes that name only when it is whole."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from builder.quantize.plan import Plan, ShardPlan, bytes_of
from builder.quantize.quark import QuarkJobs, put_worker
from builder.quantize.source import RECORD, Source
from builder.recipe.sources import hub
from builder.recipe.sources.checkpoint import INDEX
from builder.runners.workers import Worker
from builder.support.context import Context
from builder.support.errors import BadInput, Unavailable
from builder.support.files import content_key, file_chunks, human_size, readable_json, sha256_file, write_atomic

_RECEIPTS = "dayzero-receipts"
_CHECKPOINT = "checkpoint"
_WORK = "work"


def _staging_of(out: Path) -> Path:
    return out.with_name(f"{out.name}.partial")


def require_usable(out: Path, source: Source) -> None:
    staging = _staging_of(out)
    if out.is_relative_to(source.folder) or source.folder.is_relative_to(out) or source.folder.is_relative_to(staging):
        raise BadInput(f"{out} and the source, {source.folder}, lie in each other", hint="name a folder beside it")
    if os.path.ismount(out):
        raise BadInput(f"{out} is a mount point, which cannot be renamed into", hint="name a new folder inside it")
    for folder, mark in ((out, RECORD), (staging, _RECEIPTS)):
        if folder.exists() and (folder.is_file() or (any(folder.iterdir()) and not (folder / mark).exists())):
            raise BadInput(
                f"{folder} is there, and dayzero did not make it", hint="move it away, or name another --out"
            )


def clear_staging(out: Path) -> None:
    """The mark goes last, so that an interrupted removal can be finished."""
    if (staging := _staging_of(out)).is_dir():
        for entry in sorted(staging.iterdir(), key=lambda entry: entry.name == _RECEIPTS):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        staging.rmdir()


def _existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def _require_room(needs: Mapping[Path, int]) -> None:
    disks = {folder: _existing(folder).stat().st_dev for folder in needs}
    for folder in needs:
        needed = sum(size for other, size in needs.items() if disks[other] == disks[folder])
        if needed > (free := shutil.disk_usage(_existing(folder)).free):
            raise Unavailable(
                f"the disk of {folder} has {human_size(free)} free, and {human_size(needed)} are needed",
                hint="make room, or name another --out; HF_HUB_CACHE moves the downloads",
            )


class Output:
    def __init__(self, out: Path, plan: Plan, quark_version: str, device: str, context: Context) -> None:
        self.out = out
        self.plan = plan
        self.context = context
        self.folder = _staging_of(out)
        self._settings = {**plan.settings, "device": device}
        self._version = quark_version
        self._receipts = {shard.file: f"{_RECEIPTS}/{self._key_of(shard)}.json" for shard in plan.shards}

    def _key_of(self, shard: ShardPlan) -> str:
        """After a change of the excludes, only the shards that it touches are made again."""
        files = sorted({shard.file, *(file for file, _ in shard.scales.values())})
        return content_key(self._version, self._settings, vars(shard), list(map(self.plan.source.stamp_of, files)))

    def _receipt(self, shard: ShardPlan) -> dict[str, Any]:
        return dict(json.loads((self.folder / self._receipts[shard.file]).read_bytes()))

    def _is_done(self, shard: ShardPlan) -> bool:
        try:
            return bool(self._receipt(shard)["sha256"] == sha256_file(self.folder / _CHECKPOINT / shard.file))
        except (FileNotFoundError, ValueError, KeyError):
            return False

    def waiting(self) -> list[ShardPlan]:
        with self.context.progress.task("checking the shards of an earlier run"):
            return [shard for shard in self.plan.shards if not self._is_done(shard)]

    def require_room(self, waiting: Sequence[ShardPlan], at_once: int) -> None:
        source = self.plan.source
        sizes = [bytes_of(shard.outputs) for shard in waiting]
        downloads = sum(bytes_of(source.shards[name]) for name in source.missing_files() if name in source.shards)
        # A shard in FP8 passes through the disk in pieces.
        passing = max((4 * bytes_of(source.shards[shard.file]) for shard in waiting if shard.is_fp8), default=0)
        _require_room({self.out: sum(sizes) + at_once * passing, **({source.folder: downloads} if downloads else {})})

    def _download(self) -> None:
        source = self.plan.source
        sizes = {name: bytes_of(source.shards.get(name, {})) for name in source.missing_files()}
        with self.context.progress.task(f"downloading {source.name}", sum(sizes.values())) as advance:
            for name, size in sizes.items():
                hub.download(f"{source.name}@{source.revision}", name, self.context)
                advance(size)

    def _prepare(self) -> None:
        (self.folder / _RECEIPTS).mkdir(parents=True, exist_ok=True)
        for name in (_WORK, "worker"):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        for name in (_WORK, _CHECKPOINT):
            (self.folder / name).mkdir(exist_ok=True)
        for entry in (self.folder / _CHECKPOINT).iterdir():
            if entry.name not in self._receipts:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        put_worker(self.folder)

    def make(self, waiting: Sequence[ShardPlan], jobs: QuarkJobs) -> None:
        self._download()
        self._prepare()
        source = self.plan.source
        progress = self.context.progress
        left = {shard.file for shard in waiting}
        for file in left:
            (self.folder / self._receipts[file]).unlink(missing_ok=True)

        def is_made(file: str) -> bool:
            return (self.folder / self._receipts[file]).exists()

        def share(shards: Sequence[ShardPlan], worker: Worker) -> None:
            own = [shard for shard in shards if not is_made(shard.file)]
            orders = {"task": "quantize", **self._settings, "checkpoint": _CHECKPOINT, "scratch": _WORK}
            orders["shards"] = [{**asdict(shard), "receipt": self._receipts[shard.file]} for shard in own]

            def tick() -> None:
                while own and is_made(own[0].file):
                    left.discard(file := own.pop(0).file)
                    advance(bytes_of(source.shards[file]))
                    progress.say(f"shard {len(self.plan.shards) - len(left)} of {len(self.plan.shards)}: {file}")

            jobs.run(worker, orders, self.folder, source.folder, tick)

        count = min(jobs.pool.size, len(waiting))
        with progress.task("quantising", sum(bytes_of(source.shards[file]) for file in left)) as advance:
            jobs.pool.run([partial(share, waiting[place::count]) for place in range(count)])

    def finish(self, config: Mapping[str, Any], record: dict[str, Any]) -> dict[str, Any]:
        """Returns the record, with the hashes and errors."""
        plan = self.plan
        folder = self.folder / _CHECKPOINT
        receipts = {shard.file: self._receipt(shard) for shard in plan.shards}
        homes = {name: shard.file for shard in plan.shards for name in shard.outputs}
        index = {"metadata": {"total_size": bytes_of(plan.tensors)}, "weight_map": homes}
        write_atomic(folder / INDEX, readable_json(index))
        write_atomic(folder / "config.json", config_bytes(config))
        for name in plan.source.copied:
            write_atomic(folder / name, file_chunks(plan.source.folder / name))
        files = {name: sha256_file(folder / name) for name in (INDEX, "config.json", *plan.source.copied)}
        errors = [error for receipt in receipts.values() for error in receipt["errors"]]
        record = record | {
            "files": files | {file: receipt["sha256"] for file, receipt in receipts.items()},
            "source_files": {file: receipt["source_sha256"] for file, receipt in receipts.items()},
            "errors": sorted(errors, key=lambda entry: (-entry["error"], entry["tensor"])),
        }
        write_atomic(folder / RECORD, readable_json(record))
        folder.rename(self.out)
        clear_staging(self.out)
        return record


def config_bytes(config: Mapping[str, Any]) -> bytes:
    """In its own order, which some of its parts depend on."""
    return f"{json.dumps(config, indent=2)}\n".encode()
