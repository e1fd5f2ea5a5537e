"""Files of a model on the Hugging Face hub, through its own client: its cache, its login and its offline mode."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from builder.errors import BadInput, DayzeroError, NotFound, Unavailable
from builder.support.context import Context
from builder.support.files import MB, read_limited
from builder.support.secrets import redact
from builder.support.settings import connect_timeout, hub_cache


def _endpoint() -> str | None:
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or None


def read_headers(model: str, files: Sequence[str], context: Context) -> dict[str, tuple[str, list[int]]]:
    """The type and shape of each tensor in these safetensors files, by range requests for their first bytes."""
    import huggingface_hub as hub

    context.require_network(f"the safetensors headers of {model}")
    repository, _, revision = model.partition("@")
    api = hub.HfApi(endpoint=_endpoint())

    def header(file: str) -> dict[str, tuple[str, list[int]]]:
        tensors = api.parse_safetensors_file_metadata(repository, file, revision=revision or None).tensors
        return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}

    with context.progress.task(f"reading {len(files)} safetensors headers"), ThreadPoolExecutor(8) as pool:
        try:
            return {name: entry for entries in pool.map(header, files) for name, entry in entries.items()}
        except Exception as error:  # as below
            pool.shutdown(cancel_futures=True)
            cause = redact(str(error)).partition("\n")[0]
            raise Unavailable(f"cannot get the safetensors headers of {model}: {cause}") from error


def read_from_hub(model: str, filename: str, limit: int, context: Context) -> bytes:
    """`model` may end in @REVISION."""
    import huggingface_hub as hub
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    repository, _, revision = model.partition("@")
    endpoint, what = _endpoint(), f"{filename} of {model}"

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
    except Exception as error:  # the client passes on those of its HTTP library, which differs between its versions
        obstacle = Unavailable(f"cannot get {what} from the hub: {redact(str(error))}")
    try:
        data = fetched(only_cached=True)
    except errors.LocalEntryNotFoundError:
        raise obstacle from None
    context.progress.say(f"the hub was not asked, or did not answer; taking {what} from its cache")
    return data
