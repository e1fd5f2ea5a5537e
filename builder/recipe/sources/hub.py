"""Files of a model on the Hugging Face hub, through its own client: its cache, its login and its offline mode."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from builder.support.context import Context
from builder.support.errors import BadInput, DayzeroError, NotFound, Unavailable
from builder.support.files import MB, content_key, read_limited
from builder.support.secrets import redact
from builder.support.settings import connect_timeout, hub_cache, stall_timeout


def hub_endpoint() -> str:
    """Always given to the client, whose own default is what HF_ENDPOINT was when it was first imported."""
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or "https://huggingface.co"


def is_hub_id(model: str) -> bool:
    has_the_form = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@\w[\w.-]*)?", model) and not model.endswith(".json")
    return bool(has_the_form) and not os.path.exists(model)


@contextmanager
def _getting(what: str, context: Context) -> Iterator[None]:
    context.require_network(what)
    try:
        yield
    except Exception as error:  # the client passes on those of its HTTP library, which differs between its versions
        cause = redact(str(error)).partition("\n")[0]
        raise Unavailable(f"cannot get {what}: {cause}", hint="check the id; a gated model needs HF_TOKEN") from error


def listing(model: str, context: Context) -> tuple[str, list[str]]:
    """The commit that `model` stands for, and its files."""
    import huggingface_hub as hub

    (repository, _, revision) = model.partition("@")
    key = content_key(model)
    if (known := context.cache.recall("hub-files", key)) is None:
        with _getting(f"the files of {model}", context):
            api = hub.HfApi(endpoint=hub_endpoint())
            found = api.model_info(repository, revision=revision or None, timeout=stall_timeout())
        known = [found.sha, [file.rfilename for file in found.siblings or ()]]
        context.cache.remember("hub-files", content_key(f"{repository}@{found.sha}"), known)
    return known[0], known[1]


def snapshot_of(repository: str, commit: str) -> Path:
    return hub_cache() / f"models--{repository.replace('/', '--')}" / "snapshots" / commit


def download(model: str, filename: str, context: Context) -> None:
    """Into its snapshot."""
    import huggingface_hub as hub
    from huggingface_hub.utils.tqdm import disable_progress_bars

    repository, _, revision = model.partition("@")
    with _getting(f"{filename} of {model}", context), disable_progress_bars():
        hub.hf_hub_download(repository, filename, revision=revision, endpoint=hub_endpoint(), cache_dir=hub_cache())


def _hash_in_the_cache(repository: str, revision: str, filename: str) -> str | None:
    """A snapshot's file is a link to a blob that is named by the hub's hash."""
    import huggingface_hub as hub

    found = hub.try_to_load_from_cache(repository, filename, hub_cache(), revision or None)
    return os.path.basename(os.readlink(found)) if isinstance(found, str) and os.path.islink(found) else None


def file_hash(model: str, filename: str, context: Context) -> str | None:
    """The SHA-256 of a large file and git's id of a small one; None if the model has no such file."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    repository, _, revision = model.partition("@")
    try:
        with _getting(f"{filename} of {model}", context):
            url = hub.hf_hub_url(repository, filename, revision=revision or None, endpoint=hub_endpoint())
            try:
                return hub.get_hf_file_metadata(url, timeout=connect_timeout(), endpoint=hub_endpoint()).etag
            except errors.HfHubHTTPError as error:
                if error.response.status_code != 404:
                    raise
                return None
    except Unavailable:
        if not is_hub_id(model) or _hash_in_the_cache(repository, revision, "config.json") is None:
            raise
    if filename == "config.json":
        context.progress.say(f"the hub was not asked, or did not answer; taking the hashes of {model} from its cache")
    return _hash_in_the_cache(repository, revision, filename)


def read_headers(model: str, files: Sequence[str], context: Context) -> dict[str, tuple[str, list[int]]]:
    return {name: entry for own in headers_by_file(model, files, context).values() for name, entry in own.items()}


def headers_by_file(model: str, files: Sequence[str], context: Context) -> dict[str, dict[str, tuple[str, list[int]]]]:
    """The type and shape of each tensor in these safetensors files, by range requests for their first bytes."""
    import huggingface_hub as hub

    repository, _, revision = model.partition("@")
    api = hub.HfApi(endpoint=hub_endpoint())

    def header(file: str) -> dict[str, tuple[str, list[int]]]:
        tensors = api.parse_safetensors_file_metadata(repository, file, revision=revision or None).tensors
        return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}

    reading = context.progress.task(f"reading {len(files)} safetensors headers")
    with _getting(f"the safetensors headers of {model}", context), reading, ThreadPoolExecutor(8) as pool:
        return dict(zip(files, pool.map(header, files), strict=True))


def read_from_hub(model: str, filename: str, limit: int, context: Context) -> bytes:
    """`model` may end in @REVISION."""
    import huggingface_hub as hub
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    repository, _, revision = model.partition("@")
    endpoint = hub_endpoint()
    what = f"{filename} of {model}"

    def fetched(*, only_cached: bool) -> bytes:
        path = hub.hf_hub_download(
            repository,
            filename,
            revision=revision or None,
            endpoint=endpoint,
            cache_dir=hub_cache(),
            local_files_only=only_cached,
        )
        return read_limited(Path(path), limit)

    try:
        context.require_network(what)
        # Asked first, since the client would download any size, and take its cached copy without a word.
        url = hub.hf_hub_url(repository, filename, revision=revision or None, endpoint=endpoint)
        size = hub.get_hf_file_metadata(url, timeout=connect_timeout(), endpoint=endpoint).size
        if size and size > limit:
            raise BadInput(f"{what} is over the limit of {limit // MB} MB", hint="check that it is the right model")
        with disable_progress_bars():
            return fetched(only_cached=False)
    except errors.HFValidationError as error:
        raise BadInput(f"{model} is not a model's id: {error}", hint="write it like amd/NAME") from error
    except errors.HfHubHTTPError as error:
        kind = NotFound if error.response.status_code == 404 else Unavailable
        raise kind(f"the hub answered HTTP {error.response.status_code} for {what}") from error
    except DayzeroError as error:
        if not isinstance(error, Unavailable):
            raise
        obstacle = error
    except Exception as error:  # as above
        obstacle = Unavailable(f"cannot get {what} from the hub: {redact(str(error))}")
    try:
        data = fetched(only_cached=True)
    except errors.LocalEntryNotFoundError:
        raise obstacle from None
    context.progress.say(f"the hub was not asked, or did not answer; taking {what} from its cache")
    return data
