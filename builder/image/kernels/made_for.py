"""All that a compiled kernel can depend on. aiter finds a module by its name alone, so a stale one would be used."""

from msgspec import Struct, structs

from builder.image.contents.tuned_tables import TunedTables
from builder.image.recorded import ImageRecord
from builder.image.requirements.from_image import requirements_of
from builder.recipe.kernels_section import KERNELS
from builder.support.files import content_key


class MadeFor(Struct, frozen=True):
    """Each but the GPU is a hash. They are the same for an image with its kernels and without."""

    base: str
    gpu: str
    packages: str  # and overlays and files
    sglang_patches: str
    other_patches: str
    tables: str
    environment: str

    def differences(self, other: "MadeFor") -> list[str]:
        """In words."""
        names = [name for name, value in structs.asdict(self).items() if value != getattr(other, name)]
        words = {"gpu": "GPU", "packages": "packages or files", "sglang_patches": "patches", "other_patches": "patches"}
        return list(dict.fromkeys(words.get(name, name) for name in names))


def _short(value: object) -> str:
    return content_key(value)[:32]


def made_for(recorded: ImageRecord) -> MadeFor:
    diff_ids = recorded.image.diff_ids
    in_base = recorded.base_layer_count
    lower = dict(zip(recorded.lower_layers, diff_ids[in_base:], strict=False))
    tables = TunedTables("tuned-tables").read(recorded)
    written = {file["name"]: file["after"] for file in recorded.document("contents.json")["files"]}
    patched = {name: after for name, after in written.items() if name not in tables.files}
    requirements = requirements_of(recorded)
    return MadeFor(
        base=_short(diff_ids[:in_base]),
        gpu=f"{requirements.gpu} with {requirements.compute_units} compute units",
        packages=_short({name: diff_id for name, diff_id in lower.items() if name != KERNELS}),
        sglang_patches=_short({name: after for name, after in patched.items() if name.startswith("sglang/")}),
        other_patches=_short({name: after for name, after in patched.items() if not name.startswith("sglang/")}),
        tables=_short({name: written[name] for name in tables.files}),
        environment=_short(recorded.image.environment),
    )
