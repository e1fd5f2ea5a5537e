"""[kernels] as a kind of content."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from builder.image.contents.kind import Identity
from builder.image.contents.layer_kind import LayerKind, LayerRecord
from builder.image.kernels import layer
from builder.image.kernels.capture import AboutCapture, Capture, read_capture, save_capture
from builder.image.kernels.files import KernelFiles, moved_to, require_within_limits
from builder.image.kernels.layer import KernelsRecord
from builder.image.kernels.made_for import made_for
from builder.image.lower_layers import LowerLayer
from builder.image.recorded import ImageRecord
from builder.image.secret_check import NamedFile
from builder.oci.layer import LayerEntry
from builder.oci.model import Image
from builder.recipe.kernels_section import KernelsSection, bakes_kernels, kernels_section
from builder.recipe.manifest import Manifest
from builder.recipe.sources.inputs import Inputs
from builder.runners.kernel_folders import BAKED, CACHES, MODULE
from builder.support.errors import BadInput, CheckFailed, Unavailable
from builder.support.files import sha256


def _refuse_other_caches(image: Image, manifest: Manifest) -> None:
    places = {f"the profile {name}": profile.env for name, profile in manifest.profiles.items()}
    for where, env in {"[env] or the base": image.environment, **places}.items():
        for variable in (cache.variable for cache in CACHES.values() if env.get(cache.variable)):
            raise BadInput(
                f"{manifest.path}: {where} sets {variable}, so a server would not find the kernels of [kernels]",
                hint=f'remove it, or for the base\'s set {variable} = "" under [env]',
            )


def _ahead_of_time(
    section: KernelsSection, recorded: ImageRecord, inputs: Inputs, warnings: list[str]
) -> list[KernelFiles]:
    if not section.ahead_of_time:
        return []
    from builder.image.kernels.compiler import ImageCompiler
    from builder.image.kernels.for_dry_run import kernels_for_dry_runs
    from builder.image.kernels.for_rows import kernels_for_rows

    compiler = ImageCompiler(recorded, inputs)
    sources = {"rows": kernels_for_rows, "dry-run": kernels_for_dry_runs}
    return [
        made for name, source in sources.items() if name in section.ahead_of_time for made in source(compiler, warnings)
    ]


def _summary(record: KernelsRecord) -> str:
    return ", ".join(f"{count} of {cache}" for cache, count in sorted(record.counts.items())) or "none"


class Kernels(LayerKind):
    settings = KernelsSection
    title = "kernels"
    is_made_from_the_image = True

    def is_wanted(self, manifest: Manifest) -> bool:
        return bakes_kernels(manifest.sections)

    def make_layer(self, below: Image, inputs: Inputs) -> LowerLayer:
        section = kernels_section(inputs.manifest.sections)
        assert section
        _refuse_other_caches(below, inputs.manifest)
        recorded = ImageRecord(below, inputs.manifest.name)
        record = KernelsRecord(made_for(recorded), sorted(set(section.ahead_of_time)), None, {}, None, None, {}, {})
        capture = read_capture(section.captured) if section.captured else None
        warnings: list[str] = []
        details = []
        parts = _ahead_of_time(section, recorded, inputs, warnings)
        if capture and (changed := capture.about.made_for.differences(record.made_for)):
            record.left_out = f"the image has changed since its kernels were captured: its {', '.join(changed)}"
            warnings.append(f"left out: {record.left_out}; `dayzero ship` captures them again")
        elif capture and section.captured:
            record.captured = section.captured.sha256.lower()
            record.profiles = capture.about.profiles
            parts.append(KernelFiles(capture.files, capture.about.site))
            details.append(f"with those captured from {', '.join(sorted(record.profiles))}")
        files = moved_to(BAKED, {path: data for part in parts for path, data in part.files.items()})
        require_within_limits(len(files), sum(map(len, files.values())), "the layer of kernels")
        record.counts = layer.counts_of(files)
        record.hashes = layer.hashes_of(files)
        entries: list[LayerEntry] = []
        if files:
            record.site = next(str(part.site) for part in parts if part.files)
            under_ours = recorded.below_top_layer()
            entries = layer.layer_entries(files, record.site, layer.current_script(), under_ours, inputs.context)
        return LowerLayer(entries, record.to_json(), _summary(record), details, warnings)

    def unpublished_files(self, layer: LowerLayer, inputs: Inputs) -> Iterable[NamedFile]:
        return ()  # compilers made them, from files that were checked on their own way in

    def read(self, recorded: ImageRecord) -> LayerRecord | None:
        record = super().read(recorded)
        return record and {**record, "entries": lambda: recorded.lower_entries(self.name)}

    def remake_layer(
        self, record: LayerRecord, below: Image, recorded: ImageRecord, inputs: Inputs, notes: list[str]
    ) -> Sequence[LayerEntry]:
        stored = KernelsRecord.from_json(record)
        if changed := stored.made_for.differences(made_for(recorded)):
            raise CheckFailed(f"its kernels were made for another image: its {', '.join(changed)} differ")
        entries = record["entries"]()
        files = moved_to(BAKED, layer.files_among(entries))
        if layer.hashes_of(files) != stored.hashes:
            raise CheckFailed("its kernels are not those that it records")
        script = next(entry.data for entry in entries if entry.path == f"{stored.site}/{MODULE}.py")
        if script != layer.current_script() and sha256(script) not in layer.RELEASED_SCRIPTS:
            raise Unavailable(f"its {MODULE}.py is of no version that this dayzero knows")
        section = kernels_section(inputs.manifest.sections)
        confirmed: dict[str, bytes] = {}
        if section and section.captured and section.captured.sha256.lower() == stored.captured:
            confirmed = moved_to(BAKED, read_capture(section.captured).files)
        if any(files.get(path) != data for path, data in confirmed.items()):
            raise CheckFailed("its kernels are not those of the capture that it names")
        if others := sum(layer.counts_of(dict.fromkeys(files.keys() - confirmed.keys(), b"")).values()):
            notes.append(f"{others} of its kernels were not made again, and are taken from the image")
        return layer.layer_entries(files, str(stored.site), script, below, inputs.context)

    def fingerprint(self, inputs: Inputs) -> object:
        section = kernels_section(inputs.manifest.sections)
        assert section
        return sorted(set(section.ahead_of_time)), section.captured and section.captured.sha256.lower()

    def identity(self, record: LayerRecord) -> Identity:
        stored = KernelsRecord.from_json(record)
        caches = {cache: f"{count} ({stored.hashes[cache][:12]})" for cache, count in stored.counts.items()}
        sources = {"ahead of time": ", ".join(stored.ahead_of_time) or None, "captured": stored.captured}
        return {"kernels": {**caches, **sources}}

    def components(self, record: LayerRecord) -> list[dict[str, Any]]:
        hashes = KernelsRecord.from_json(record).hashes
        return [
            {"type": "file", "name": f"{BAKED}/{cache}", "hashes": [{"alg": "SHA-256", "content": value}]}
            for cache, value in hashes.items()
        ]

    def restore(self, record: LayerRecord, manifest: Manifest, folder: Path) -> Manifest:
        """As a capture, so that a candidate gets these very kernels if they were made for it, and otherwise none."""
        stored = KernelsRecord.from_json(record)
        if not stored.site:
            return manifest
        about = AboutCapture(stored.made_for, stored.site, stored.profiles)
        pin = save_capture(Capture(about, layer.files_among(record["entries"]())), folder, self.name)
        return replace(manifest, sections={**manifest.sections, self.name: KernelsSection((), pin)})
