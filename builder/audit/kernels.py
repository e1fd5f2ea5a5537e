"""`cuda-only-kernel`: JIT kernels that cannot compile on ROCm because of a header."""

import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from builder.audit.includes import KERNEL_SUFFIXES, IncludeScanner
from builder.audit.reachability import Launch, Reachability, ReachSettings, Symbol
from builder.dryrun.findings import Finding
from builder.patches.patched_tree import PatchedTree
from builder.proofs.hip import cuda_headers_reached, jit_root
from builder.proofs.toolchain import Toolchain
from builder.support.context import Context
from builder.support.errors import BadInput


@dataclass(frozen=True)
class KernelAudit:
    reachable: list[Finding]
    others: list[Finding]
    reached_files: list[str]  # from the package's folder: Python modules and kernel sources
    kernel_count: int
    unchecked: list[str]
    possible: list[Finding] = field(default_factory=list)  # within static reach, and called by no dry run


def package_reader(source: PatchedTree, folder: str = "") -> Callable[[str], bytes | None]:
    def read(path: str) -> bytes | None:
        state = source.read(f"{source.tree.upstream.package}/{folder}{path}")
        return state.data if state else None

    return read


def jit_folder(source: PatchedTree) -> str | None:
    root = jit_root(source.tree.package_folder)
    return f"{root.relative_to(source.tree.package_folder)}/" if root else None


def kernel_files(source: PatchedTree, folder: str) -> list[str]:
    top = source.tree.package_folder / folder
    prefix = f"{source.tree.upstream.package}/{folder}"
    names = {str(file.relative_to(top)) for file in (top / "csrc").rglob("*")}
    names |= {path.removeprefix(prefix) for path in source.changes if path.startswith(f"{prefix}csrc/")}
    return sorted(name for name in names if name.endswith(KERNEL_SUFFIXES) and source.changes.get(prefix + name, True))


def unset_keys(source: PatchedTree, config: Mapping[str, Any]) -> list[str]:
    """Keys that sglang's models read with a default of None, and that this config does not set."""
    reads = re.compile(rb'getattr\(\s*[\w.]*config,\s*"(\w+)",\s*None')
    files = (source.tree.package_folder / "srt" / "models").glob("*.py")
    optional = {key.decode() for file in files for key in reads.findall(file.read_bytes())}
    return sorted(key for key in optional if config.get(key) is None)


def audit_kernels(
    source: PatchedTree,
    gpu: str,
    classes: Sequence[Symbol],
    modules: Sequence[str],
    settings: ReachSettings,
    called: Sequence[Launch] | None = None,
) -> KernelAudit:
    """`classes`, and all classes of `modules`, are where the model's code starts. Given a dry run's calls, only they count."""
    reach = Reachability(package_reader(source), settings)
    try:
        launches = reach.launches([*classes, *(symbol for module in modules for symbol in reach.classes_of(module))])
    except SyntaxError as error:
        raise BadInput(
            f"sglang's {error.filename}:{error.lineno} is not Python that this interpreter reads",
            hint="check the patches, or use a newer Python",
        ) from error
    folder = jit_folder(source)
    if folder is None:
        return KernelAudit(
            [], [], sorted(reach.files), 0, ["JIT kernels: this sglang has no jit_kernel/ or kernels/jit/ folder"]
        )
    scanner = IncludeScanner(package_reader(source, folder), gpu)
    kernels = kernel_files(source, folder)
    reachable: list[Finding] = []
    others: list[Finding] = []
    files = set(reach.files)
    possible: list[Finding] = []
    for kernel in kernels:
        includes, parts = scanner.scan(kernel)
        name = kernel.removeprefix("csrc/")
        launch = next((launch for launch in (*(called or ()), *launches) if re.fullmatch(launch.pattern, name)), None)
        if launch:
            files |= {folder + part for part in parts}
        if includes:
            headers = ", ".join(dict.fromkeys(include.header for include in includes))
            finding = Finding(
                "cuda-only-kernel",
                f"sglang/{folder}{includes[0].file}",
                includes[0].line,
                f"{name} includes {headers} under USE_ROCM"
                + (f"; reached by {' > '.join(launch.trail)}" if launch else ""),
                "its JIT compile fails on ROCm: the server stops, or falls back silently and tries again at every step",
                "guard the include with USE_ROCM; `dayzero new` drafts that patch where it is enough",
                {
                    "kernel": name,
                    "reachable": launch is not None,
                    "includes": list(map(asdict, includes)),
                    "wrappers": list(launch.wrappers if launch else ()),
                },
            )
            if launch is None:
                others.append(finding)
            elif called is None or launch in called:
                reachable.append(finding)
            else:
                possible.append(finding)
    unchecked = [f"a condition was taken as false: {where}" for where in sorted(scanner.not_understood)]
    return KernelAudit(reachable, others, sorted(files), len(kernels), unchecked, possible)


def confirmed(audit: KernelAudit, source: PatchedTree, gpu: str, toolchain: Toolchain, context: Context) -> KernelAudit:
    """Ask the compiler about each reachable kernel."""
    if not audit.reachable:
        return audit
    with (
        context.cache.scratch() as folder,
        context.progress.task("confirming with the compiler"),
        ThreadPoolExecutor(4) as pool,
    ):
        source.tree.copy_to(folder, source.changes)
        root = folder / source.tree.upstream.package / str(jit_folder(source))
        answers = list(
            pool.map(
                lambda finding: cuda_headers_reached(toolchain, root, gpu, finding.facts["kernel"]), audit.reachable
            )
        )
    words = ["not-run" if answer is None else "confirmed" if answer else "contradicted" for answer in answers]
    return replace(
        audit,
        reachable=[
            replace(f, facts={**f.facts, "compiler": word}) for f, word in zip(audit.reachable, words, strict=True)
        ],
    )
