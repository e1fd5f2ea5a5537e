"""OCI image layouts: a folder of blobs with an index."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from builder.oci.model import MAX_DOCUMENT_SIZE, OCI_INDEX, Descriptor, Image, Store, load_image
from builder.support.errors import BadInput, NotFound
from builder.support.files import canonical_json, file_chunks, hex_of, parse_json_object, read_limited, write_atomic
from builder.support.progress import Progress
from builder.support.streams import counted, verified
from builder.support.suggest import did_you_mean

NAME_ANNOTATION = "org.opencontainers.image.ref.name"
CONTAINERD_NAME_ANNOTATION = "io.containerd.image.name"
# Where a thin layout's missing layers are. It lives in the index, so it is no part of the image's digest.
BASE_ANNOTATION = "dayzero.base-layers-at"
LAYOUT_MARKER = canonical_json({"imageLayoutVersion": "1.0.0"})


def blob_name(digest: str) -> str:
    return f"blobs/sha256/{hex_of(digest)}"


class LayoutStore:
    def __init__(self, root: Path, open_base: Callable[[], Store] | None = None) -> None:
        self.root = root
        self._open_base = open_base

    def holds(self, descriptor: Descriptor) -> bool:
        return (self.root / blob_name(descriptor.digest)).is_file()

    def base_store(self) -> Store | None:
        return self._open_base() if self._open_base else None

    def read_document(self, descriptor: Descriptor) -> bytes:
        if descriptor.size > MAX_DOCUMENT_SIZE:
            raise BadInput(f"{self.root} holds a manifest or config over {MAX_DOCUMENT_SIZE} bytes")
        return b"".join(self.read_blob(descriptor))

    def read_blob(self, descriptor: Descriptor) -> Iterator[bytes]:
        path = self.root / blob_name(descriptor.digest)
        if path.is_file():
            return verified(file_chunks(path), hex_of(descriptor.digest), str(path))
        if base := self.base_store():
            return base.read_blob(descriptor)
        raise NotFound(f"the layout {self.root} lacks {descriptor.digest}", hint="copy the whole image again")


def index_entries(index: bytes, name: object) -> list[dict[str, Any]]:
    entries = parse_json_object(index, name, "copy the image again").get("manifests")
    return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []


def _names_of(entry: dict[str, Any]) -> list[str]:
    annotations = entry.get("annotations") or {}
    return [annotations[key] for key in (NAME_ANNOTATION, CONTAINERD_NAME_ANNOTATION) if key in annotations]


def choose_entries(entries: list[dict[str, Any]], tag: str | None, where: object) -> list[dict[str, Any]]:
    """The index entries of one image: several only when they are its platforms."""
    known = [name for entry in entries for name in _names_of(entry)]
    if tag:
        entries = [e for e in entries if any(tag in (n, n.split("/", 1)[-1]) for n in _names_of(e))]
        if not entries:
            raise NotFound(f"{where} has no image named {tag!r}", hint=did_you_mean(tag, known))
    if not entries:
        raise BadInput(f"{where} holds no image", hint="copy an image into it first")
    platforms = {str(entry.get("platform")) for entry in entries}
    if len({entry.get("digest") for entry in entries}) > len(platforms):
        raise BadInput(f"{where} holds several images", details=known, hint=f"name one: {where}:NAME")
    return entries


def read_layout(root: Path, tag: str | None, open_store: Callable[[str], Store]) -> Image:
    index = root / "index.json"
    if not index.is_file():
        raise NotFound(f"there is no OCI layout at {root}", hint="name a folder that holds index.json")
    entries = choose_entries(index_entries(read_limited(index, MAX_DOCUMENT_SIZE), index), tag, f"oci:{root}")
    base = (entries[0].get("annotations") or {}).get(BASE_ANNOTATION)
    store = LayoutStore(root, (lambda: open_store(base)) if base else None)
    return load_image(store, canonical_json({"manifests": entries}), f"oci:{root}")


def check_output_folder(root: Path) -> None:
    if not root.exists() or (root / "oci-layout").is_file():
        return
    if not root.is_dir() or any(not child.name.startswith(".tmp-") for child in root.iterdir()):
        raise BadInput(f"{root} exists and is not an OCI layout", hint="name a new or empty folder")


def index_for(entries: list[dict[str, Any]]) -> bytes:
    return canonical_json({"schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": entries})


def write_layout(
    image: Image,
    root: Path,
    name: str,
    progress: Progress,
    *,
    base_at: str | None = None,
    replaces: tuple[str, ...] = (),
) -> None:
    """Write the image under `name`, beside the layout's other images. The index is written last.

    With `base_at` the layout is thin: it records where the base's layers are instead of copying them.
    """
    check_output_folder(root)
    write_atomic(root / "oci-layout", LAYOUT_MARKER)
    for descriptor in [image.config_descriptor, *image.layers]:
        path = root / blob_name(descriptor.digest)
        if descriptor.digest in image.own_blobs or descriptor == image.config_descriptor:
            write_atomic(path, image.read_blob(descriptor))
        elif base_at:
            _link_if_local(image, descriptor, path)
        elif not (path.is_file() and path.stat().st_size == descriptor.size):
            with progress.task(f"copying layer {descriptor.digest[7:19]}", descriptor.size) as advance:
                write_atomic(path, counted(image.read_blob(descriptor), advance))
    write_atomic(root / blob_name(image.digest), image.manifest_bytes)

    index = root / "index.json"
    others = index_entries(read_limited(index, MAX_DOCUMENT_SIZE), index) if index.is_file() else []
    others = [entry for entry in others if not {name, *replaces} & set(_names_of(entry))]
    annotations = {NAME_ANNOTATION: name, **({BASE_ANNOTATION: base_at} if base_at else {})}
    write_atomic(index, index_for([*others, {**image.descriptor.to_json(), "annotations": annotations}]))


def _link_if_local(image: Image, descriptor: Descriptor, path: Path) -> None:
    """A base in a layout costs nothing to include, and other tools can then read the whole image."""
    if isinstance(image.store, LayoutStore) and image.store.holds(descriptor) and not path.exists():
        source = (image.store.root / blob_name(descriptor.digest)).resolve()
        path.unlink(missing_ok=True)  # a link whose target has gone
        try:
            os.link(source, path)
        except FileExistsError:
            return
        except OSError:
            os.symlink(source, path)
