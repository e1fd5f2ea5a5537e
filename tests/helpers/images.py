"""Making and reading images without the code under test."""

import gzip
import hashlib
import io
import json
import tarfile
from dataclasses import dataclass
from pathlib import Path

SGLANG_AT = "sgl-workspace/sglang/python/sglang"
AITER_AT = "sgl-workspace/aiter/aiter"
OCI_TYPES = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.oci.image.layer.v1.tar+gzip",
)
DOCKER_TYPES = (
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.container.image.v1+json",
    "application/vnd.docker.image.rootfs.diff.tar.gzip",
)


@dataclass
class Folder:
    mode: int = 0o755
    uid: int = 0


@dataclass
class Link:
    target: str
    hard: bool = False


@dataclass
class Program:
    text: str


def tar_of(entries):
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w") as archive:
        for name, value in entries.items():
            info, data = tarfile.TarInfo(name), b""
            if isinstance(value, Folder):
                info.type, info.mode, info.uid, info.gid = tarfile.DIRTYPE, value.mode, value.uid, value.uid
            elif isinstance(value, Link):
                info.type, info.linkname = tarfile.LNKTYPE if value.hard else tarfile.SYMTYPE, value.target
            elif isinstance(value, Program):
                data = value.text.encode()
                info.size, info.mode = len(data), 0o755
            else:
                data = value.encode() if isinstance(value, str) else value
                info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return output.getvalue()


def owned_by_root(info):
    info.uid, info.gid, info.uname, info.gname = 0, 0, "", ""
    return info


def tar_of_folder(folder):
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w") as archive:
        for child in sorted(Path(folder).iterdir()):
            archive.add(child, child.name, filter=owned_by_root)
    return output.getvalue()


def under(prefix, files):
    return {f"{prefix}/{name}": content for name, content in files.items()}


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def add_blob(layout, media_type, data):
    (layout / "blobs/sha256").mkdir(parents=True, exist_ok=True)
    (layout / "blobs/sha256" / digest(data)[7:]).write_bytes(data)
    return {"mediaType": media_type, "digest": digest(data), "size": len(data)}


def add_image(layout, layers, settings=None, types=OCI_TYPES, architecture="amd64", compress=None):
    tars = [layer if isinstance(layer, bytes) else tar_of(layer) for layer in layers]
    config = {
        "architecture": architecture,
        "os": "linux",
        "created": "2026-01-01T00:00:00Z",
        "config": {"Env": ["PATH=/usr/bin:/bin"], "Cmd": ["/bin/sh"], **(settings or {})},
        "rootfs": {"type": "layers", "diff_ids": list(map(digest, tars))},
        "history": [{"created_by": f"step {index}"} for index in range(len(tars))],
    }
    compress = compress or (lambda tar: gzip.compress(tar, 1, mtime=0))
    manifest = {
        "schemaVersion": 2,
        "mediaType": types[0],
        "config": add_blob(layout, types[1], json.dumps(config).encode()),
        "layers": [add_blob(layout, types[2], compress(tar)) for tar in tars],
    }
    return add_blob(layout, types[0], json.dumps(manifest).encode())


def write_index(layout, entries):
    (layout / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    (layout / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": entries}))
    return f"oci:{layout}"


def make_layout(layout, layers, **options):
    return write_index(layout, [add_image(layout, layers, **options)])


class Built:
    """The one image of a layout."""

    def __init__(self, layout):
        self.layout = Path(layout)
        (entry,) = json.loads((self.layout / "index.json").read_text())["manifests"]
        self.tag = entry.get("annotations", {}).get("org.opencontainers.image.ref.name")
        self.digest = entry["digest"]
        self.manifest = json.loads(self.blob(entry))
        self.config = json.loads(self.blob(self.manifest["config"]))
        self.labels = self.config["config"].get("Labels", {})

    def blob(self, descriptor):
        data = (self.layout / "blobs/sha256" / descriptor["digest"][7:]).read_bytes()
        assert digest(data) == descriptor["digest"]
        return data

    def _top(self):
        return tarfile.open(fileobj=io.BytesIO(self.blob(self.manifest["layers"][-1])))

    @property
    def members(self):
        with self._top() as archive:
            return {member.name: member for member in archive}

    def read(self, name):
        with self._top() as archive:
            return archive.extractfile(name).read()
