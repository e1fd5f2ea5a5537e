"""Runs inside the image, on Python 3.10: brings a model of the hub into the node's cache, where sglang looks for it."""

import sys
from concurrent.futures import ThreadPoolExecutor

TOTAL = "bytes to fetch:"
FETCHED = "bytes fetched:"
_AT_ONCE = 8
_NOT_FOR_SGLANG = (".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack")


def main(model: str, revision: str = "main") -> None:
    import huggingface_hub as hub

    try:
        listed = hub.model_info(model, revision=revision, files_metadata=True).siblings or []
    except Exception as error:  # its class depends on the client's version
        if hub.try_to_load_from_cache(model, "config.json", revision=revision):
            return  # as for sglang, the cache does with no hub
        sys.exit(" ".join(str(error).split()))
    sizes = {file.rfilename: file.size or 0 for file in listed if "/" not in file.rfilename}
    if any(name.endswith(".safetensors") for name in sizes):
        sizes = {name: size for name, size in sizes.items() if not name.endswith(_NOT_FOR_SGLANG)}
    sys.stdout.write(f"\n{TOTAL} {sum(sizes.values())}\n")

    def fetch(name: str) -> None:
        hub.hf_hub_download(model, name, revision=revision)
        sys.stdout.write(f"\n{FETCHED} {sizes[name]}\n")

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(fetch, sizes))


if __name__ == "__main__":
    main(*sys.argv[1:])
