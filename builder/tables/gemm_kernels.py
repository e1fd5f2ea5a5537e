"""Whether an aiter can run the kernel that a GEMM row names, and whether a base has compiled it."""

import json
import posixpath
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from builder.support import process
from builder.support.context import Context
from builder.support.files import content_key, parse_json_object, sha256, write_atomic
from builder.tables.aiter_tables import AiterTables
from builder.tables.kinds import BF16, TableKind
from builder.tables.table import Row

_BUILD_SETTINGS = "jit/optCompilerConfig.json"
_PROBE = Path(__file__).with_name("gemm_probe.py")
_PROBE_SECONDS = 120
# For a kind and the beginning of a name, the file and function that aiter gives the name to.
_FLYDSL_PARSERS = {
    (BF16.name, "flydsl_"): ("ops/flydsl/gemm_kernels.py", "get_flydsl_splitk_hgemm_kernel_params"),
    ("a8w8_bpreshuffle_tuned_gemm", "flydsl_bpreshuflle"): ("ops/gemm_op_a8w8.py", "_parse_flydsl_kernel_name"),
}
_NEED_NO_NAME = ("torch", "triton", "skinny")


class KernelChoice(NamedTuple):
    """What a row asks aiter to run."""

    libtype: str
    number: str
    name: str

    @classmethod
    def of(cls, row: Row) -> "KernelChoice":
        name = row.cells.get("kernelName", "")
        libtype = row.cells.get("libtype") or ("asm" if name.startswith("_ZN") else "ck")
        return cls(libtype, (row.cells.get("kernelId") or row.cells.get("solidx") or "").removesuffix(".0"), name)

    def __str__(self) -> str:
        return " ".join(self)


@dataclass(frozen=True)
class KernelRefusal:
    kind: str
    message: str
    module: str = ""  # compiling this one again would fix it


class Generator(NamedTuple):
    by_id: Mapping[str, str]
    names: Collection[str]
    always: Collection[str]  # compiled whatever the tables say
    goes_by_id: bool
    compiles_shapes: bool  # the module chooses by shape, from the rows that it was compiled with


class GemmKernels:
    def __init__(self, aiter: AiterTables, context: Context) -> None:
        self._aiter = aiter
        self._files = aiter.files
        self._context = context
        self.not_checked: dict[str, None] = {}
        self.unconfirmed: set[KernelChoice] = set()
        self._generator = cache(self._read_generator)
        self._compiled = cache(
            lambda name: {KernelChoice.of(r).name for r in aiter.stock.own_rows(aiter.kinds[name]).values()}
        )

    def _probe(self, files: Mapping[str, bytes], question: Mapping[str, Any]) -> dict[str, Any] | None:
        question = {**question, "gpu": self._aiter.gpu}
        key = content_key(sha256(_PROBE.read_bytes()), {name: sha256(data) for name, data in files.items()}, question)
        if (known := self._context.cache.recall("kernels", key)) is None:
            reading = self._context.progress.task("reading aiter's lists of GEMM kernels")
            with reading, self._context.cache.scratch() as folder:
                for name, data in files.items():
                    write_atomic(folder / name, data)
                asked = json.dumps({**question, "file": str(folder / question["file"])}).encode()
                finished = process.run([sys.executable, "-I", _PROBE], stdin=asked, cwd=folder, timeout=_PROBE_SECONDS)
            if finished.returncode != 0:
                return None
            self._context.cache.remember("kernels", key, known := json.loads(finished.stdout.rpartition("\n")[2]))
        return dict(known)

    def _read_generator(self, module: str) -> Generator | None:
        settings = parse_json_object(self._files.read(_BUILD_SETTINGS) or b"{}", _BUILD_SETTINGS, "correct it")
        command = re.search(r"\{AITER_CSRC_DIR\}/([\w/]+\.py)", str(settings.get(module, {}).get("blob_gen_cmd")))
        if command is None:
            return None
        folder, script = posixpath.split(self._files.beside(f"csrc/{command[1]}"))
        beside = [name for name in self._files.listing(folder) if name.endswith(".py")]
        files = {name: self._files.read(f"{folder}/{name}") or b"" for name in beside}
        found = self._probe(files, {"file": script}) if script in files else None
        if not (found and found["names"]):
            return None
        by_name = b"kernels_by_name" in files[script]
        by_kernel = re.search(rb"write_name_keyed_lookup_header|compiled_kids", files[script])
        return Generator(found["by_id"], found["names"], found["always"], not by_name, not by_kernel)

    @cached_property
    def _assembly(self) -> set[str]:
        top = self._files.beside(f"hsa/{self._aiter.gpu}")
        folders = [f"{top}/{name}" for name in self._files.listing(top) if "gemm" in name and "." not in name]
        lists = [
            f"{folder}/{name}" for folder in folders for name in self._files.listing(folder) if name[-4:] == ".csv"
        ]
        return {name for path in lists for name in re.findall(r"_ZN\w+", self._files.text(path))}

    def _cannot_check(self, choices: Iterable[KernelChoice], what: str) -> dict[KernelChoice, KernelRefusal]:
        self.not_checked[what] = None
        self.unconfirmed.update(choices)
        return {}

    def refusals(self, kind: TableKind, choices: Collection[KernelChoice]) -> dict[KernelChoice, KernelRefusal]:
        """For rows that aiter's own tables lack."""
        found: dict[KernelChoice, KernelRefusal] = {}
        for libtype in sorted({choice.libtype for choice in choices}):
            found |= self._of_library(kind, libtype, [choice for choice in choices if choice.libtype == libtype])
        return found

    def _of_library(
        self, kind: TableKind, libtype: str, choices: list[KernelChoice]
    ) -> dict[KernelChoice, KernelRefusal]:
        runs_it = self._aiter.runs_libtype(kind, libtype)
        if runs_it is None:
            return self._cannot_check(choices, f"the kernels of {kind.name}: this aiter's {kind.entry[1]} is not found")
        if not runs_it:
            return dict.fromkeys(
                choices, KernelRefusal("unknown-kernel", f"this aiter runs no {libtype} row of {kind.name}")
            )
        if libtype in _NEED_NO_NAME:
            return {}
        if libtype == "hipblaslt":
            return self._cannot_check(choices, "hipBLASLt's solution numbers, which hold for one ROCm only")
        if libtype in kind.modules:
            return self._of_module(kind, kind.modules[libtype], choices)
        if libtype == "asm" and self._assembly:
            return _lacking(choice for choice in choices if choice.name not in self._assembly)
        return self._by_aiters_parsers(kind, libtype, choices)

    def _by_aiters_parsers(
        self, kind: TableKind, libtype: str, choices: list[KernelChoice]
    ) -> dict[KernelChoice, KernelRefusal]:
        """A FlyDSL kernel exists if aiter can parse its name."""
        found = {}
        for (name, start), (path, function) in _FLYDSL_PARSERS.items():
            asked = sorted({choice.name for choice in choices if choice.name.startswith(start)})
            if name == kind.name and asked and (source := self._files.read(path)):
                question = {"file": "parser.py", "function": function, "names": asked}
                if answer := self._probe({"parser.py": source}, question):
                    found = _lacking(c for c in choices if c.name in asked and c.name not in answer["names"])
                    choices = [choice for choice in choices if choice.name not in asked]
        return found | (self._cannot_check(choices, f"names of {libtype} kernels of {kind.name}") if choices else {})

    def _of_module(
        self, kind: TableKind, module: str, choices: list[KernelChoice]
    ) -> dict[KernelChoice, KernelRefusal]:
        generator = self._generator(module)
        prebuilt = self._files.prebuilt
        if generator is None:
            found = self._cannot_check(choices, f"names of the kernels of {module}: its generator is not understood")
        elif generator.goes_by_id:
            found = {
                choice: KernelRefusal("unknown-kernel", f"this aiter's kernel {choice.number} is not {choice.name}")
                for choice in choices
                if generator.by_id.get(choice.number) != choice.name
            }
        else:
            found = _lacking(choice for choice in choices if choice.name not in generator.names)
        if prebuilt is not None and module not in prebuilt:
            return found  # aiter compiles it at the first call, with our rows
        whose = "a base's" if prebuilt is None else "the base's"
        if generator is None or generator.compiles_shapes:
            cause = f"{whose} {module}.so has its shapes compiled in, so it would pass over this row silently"
            return dict.fromkeys(choices, KernelRefusal("not-built", cause, module)) | found
        for choice in choices:
            if choice.name not in self._compiled(kind.name) and choice.name not in generator.always:
                cause = f"{whose} {module}.so holds only the kernels of its own tables, and not {choice.name}"
                found.setdefault(choice, KernelRefusal("not-built", f"{cause}; aiter would raise", module))
        return found


def _lacking(choices: Iterable[KernelChoice]) -> dict[KernelChoice, KernelRefusal]:
    return {choice: KernelRefusal("unknown-kernel", f"this aiter has no kernel {choice.name}") for choice in choices}
