"""The kernels that the baked rows call for: FlyDSL's, and aiter's modules that the tables outdate."""

import json
import posixpath
from collections.abc import Mapping
from pathlib import Path

from msgspec import structs

from builder.image.contents.tuned_tables import RecordedTables, TunedTables
from builder.image.kernels.compiler import RESULT, WORK_LOG, ImageCompiler
from builder.image.kernels.files import KernelFiles, kernels_in, unpack
from builder.runners.interface import last_lines
from builder.support.errors import CheckFailed
from builder.support.files import text_lines, write_atomic
from builder.support.shorten import counted, first_lines, first_names
from builder.tables.kinds import MOE

_LISTING_SECONDS = 1800
_COMPILING_SECONDS = 6 * 3600
_SHOWN = 5
# The modules of aiter.aot.flydsl that read such a table. An aiter need not have them all.
_FOR_MOE = ("moe", "mxfp4_moe")
_FOR_GEMMS = ("gemm",)
_ADVICE = 'fix that cause, or take "rows" out of `ahead_of_time` under [kernels]'


def _failed(doing: str, code: int | None, folder: Path) -> CheckFailed:
    log = folder / WORK_LOG
    causes = [line.strip()[:300] for line in text_lines(log) if "[FAIL]" in line]
    ending = " in time" if code is None else ""
    details = first_lines(causes, _SHOWN) or last_lines(log, _SHOWN)
    return CheckFailed(f"the image could not {doing}{ending}", details=details, hint=_ADVICE)


def _flydsl_names(tables: RecordedTables) -> dict[str, set[str]]:
    """By the tables that have any."""
    names = {}
    for file in tables.files:
        cells = (cell for row in tables.table(file).rows for cell in row.cells.values())
        if found := {cell for cell in cells if cell.startswith("flydsl_")}:
            names[file] = found
    return names


class _FlyDslRows:
    def __init__(self, compiler: ImageCompiler, tables: RecordedTables) -> None:
        self._compiler = compiler
        self._tables = tables
        self.names = _flydsl_names(tables)
        # aiter's kernels do not import sglang, and each is made from its own row alone.
        self._toolchain = structs.replace(compiler.made_for, sglang_patches="", tables="")

    def _key(self, job: str) -> str:
        return self._compiler.key(self._toolchain, job)

    def _request(self, folder: Path) -> dict[str, object]:
        entry_points = {}
        for file in self.names:
            write_atomic(folder / posixpath.basename(file), self._tables.files[file])
            is_moe = self._tables.origins[file].kind == MOE.name
            entry_points[posixpath.basename(file)] = _FOR_MOE if is_moe else _FOR_GEMMS
        return {"tables": entry_points}

    def jobs(self) -> dict[str, str]:
        """The kernel's name for each compile that aiter makes of the rows."""
        context = self._compiler.context
        key = self._compiler.key(self._toolchain, self._compiler.made_for.tables)
        if (known := context.cache.recall("kernel-jobs", key)) is not None:
            return dict(known)
        with context.cache.scratch() as folder, context.progress.task("asking the image's aiter for the rows' kernels"):
            code = self._compiler.run("list_rows", folder, self._request(folder), ["jobs.json"], _LISTING_SECONDS)
            if code != 0:
                raise _failed("list the kernels of its rows", code, folder)
            jobs: dict[str, str] = json.loads((folder / "jobs.json").read_bytes())
        context.cache.remember("kernel-jobs", key, jobs)
        return jobs

    def _compile(self, jobs: Mapping[str, str]) -> None:
        """Each result is kept as it appears, so a build that is stopped goes on from there."""
        context = self._compiler.context
        waiting = set(jobs)
        with (
            context.cache.scratch() as folder,
            context.progress.counting("compiling the rows' kernels", len(jobs)) as advance,
        ):

            def keep_the_finished() -> None:
                for job in waiting & {file.stem for file in folder.glob("*.tar")}:
                    made = unpack((folder / f"{job}.tar").read_bytes(), jobs[job])
                    if kernels_in(made.files):
                        self._compiler.remember(self._key(job), made)
                        waiting.remove(job)
                        advance(1)

            request = {**self._request(folder), "keys": sorted(jobs)}
            outputs = [f"{job}.tar" for job in jobs]
            code = self._compiler.run("compile_rows", folder, request, outputs, _COMPILING_SECONDS, keep_the_finished)
            if waiting:
                raise _failed(f"compile {first_names(sorted({jobs[job] for job in waiting}), _SHOWN)}", code, folder)

    def kernels(self, jobs: Mapping[str, str]) -> list[KernelFiles]:
        known = {job: self._compiler.recall(self._key(job)) for job in sorted(jobs)}
        if missing := {job: jobs[job] for job, files in known.items() if files is None}:
            self._compile(missing)
            known |= {job: self._compiler.recall(self._key(job)) for job in missing}
        return [files for files in known.values() if files]


def _module(compiler: ImageCompiler, name: str) -> KernelFiles:
    """It holds the kernels that the tables name, so it depends on them all."""
    key = compiler.key(structs.replace(compiler.made_for, sglang_patches=""), name)
    if known := compiler.recall(key):
        return known
    context = compiler.context
    with context.cache.scratch() as folder, context.progress.task(f"compiling aiter's {name}"):
        code = compiler.run("compile_module", folder, {"module": name}, [RESULT], _COMPILING_SECONDS)
        made = unpack((folder / RESULT).read_bytes(), name) if code == 0 else None
        if made is None or f"aiter/{name}.so" not in made.files:
            raise _failed(f"compile aiter's {name}", code, folder)
    compiler.remember(key, made)
    return made


def kernels_for_rows(compiler: ImageCompiler, warnings: list[str]) -> list[KernelFiles]:
    tables = TunedTables("tuned-tables").read(compiler.recorded)
    rows = _FlyDslRows(compiler, tables)
    jobs = rows.jobs() if rows.names else {}
    # aiter only prints a warning of a name that it cannot compile.
    if left := sorted({name for names in rows.names.values() for name in names} - set(jobs.values())):
        warnings.append(
            f"this aiter cannot compile {counted(len(left), 'kernel')} of the rows without a GPU: {first_names(left, _SHOWN)}"
        )
    return [*rows.kernels(jobs), *(_module(compiler, name) for name in sorted(tables.rebuilt))]
