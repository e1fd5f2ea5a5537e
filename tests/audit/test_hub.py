import json

import pytest

from builder.recipe.sources.checkpoint import load_checkpoint
from builder.support.cache import Cache
from builder.support.context import Context
from builder.support.errors import BadInput, Unavailable
from tests.e2e.models import MODEL
from tests.helpers import models
from tests.helpers.cli import dayzero_process
from tests.helpers.repos import write_files
from tests.helpers.servers import serving
from tests.helpers.tools import free_port, lacking

CONFIG = json.dumps(models.LLAMA).encode()


@pytest.fixture
def hub(monkeypatch):
    """It answers with the headers that huggingface_hub's get_hf_file_metadata reads."""
    asked = []

    def answer(request):
        asked.append((request.path, request.headers.get("Authorization")))
        size = {"/org/llama/resolve/main/config.json": len(CONFIG), "/org/huge/resolve/main/config.json": 1 << 40}
        request.send_response(200 if request.path in size else 404)
        for name, value in {
            "X-Repo-Commit": "a" * 40,
            "ETag": '"one"',
            "Content-Length": size.get(request.path, 0),
        }.items():
            request.send_header(name, str(value))
        request.end_headers()
        if request.command == "GET" and request.path in size:
            request.wfile.write(CONFIG)

    with serving(answer) as host:
        monkeypatch.setenv("HF_ENDPOINT", f"http://{host}")
        monkeypatch.setenv("PIP_NO_INDEX", "1")  # or the audit would search real releases for the model
        yield asked


@pytest.mark.upstream
def test_a_real_models_config_goes_into_the_hubs_cache_and_is_found_there_offline(context, tmp_path, monkeypatch):
    # As if HF_ENDPOINT had named another hub when the client was first imported.
    gone = f"http://127.0.0.1:{free_port()}"
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", gone)
    monkeypatch.setattr(
        "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", gone + "/{repo_id}/resolve/{revision}/{filename}"
    )
    try:
        online = load_checkpoint(MODEL, context)
    except Unavailable as error:
        lacking(f"the hub is out of reach: {error.details}")
    assert online.architecture == "LlamaForCausalLM"
    assert [file.name for file in tmp_path.glob("models/hub/models--*/snapshots/*/*")] == ["config.json"]
    assert load_checkpoint(MODEL, Context(Cache(tmp_path / "another"), offline=True)) == online


def test_only_the_config_and_the_index_are_asked_for_with_the_saved_login(hub, toy, tmp_path):
    write_files(tmp_path, {"models/token": "hf_saved"})
    said = dayzero_process("audit", "org/llama", "--workspace", toy.root, "--json", code=1)
    assert said.json["architecture"] == "LlamaForCausalLM" and "hf_saved" not in said.out + said.err
    files = {(path.rpartition("/")[2], login) for path, login in hub if path.startswith("/org/")}
    assert files == {("config.json", "Bearer hf_saved"), ("model.safetensors.index.json", "Bearer hf_saved")}


def test_a_cached_copy_is_taken_only_with_a_word(hub, toy, context, monkeypatch):
    load_checkpoint("org/llama", context)
    del hub[:]
    audit = ["audit", "org/llama", "--workspace", toy.root]
    assert "from its cache" in dayzero_process(*audit, code=1, env={"HF_HUB_OFFLINE": "1"}).err and not hub
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    assert "from its cache" in dayzero_process(*audit, code=1).err


@pytest.mark.parametrize(
    ("model", "error"), [("org/missing", Unavailable), ("org/huge", BadInput), ("a/b--c", BadInput)]
)
def test_a_model_that_is_missing_too_large_or_misnamed(hub, context, model, error):
    with pytest.raises(error, match=model):
        load_checkpoint(model, context)
