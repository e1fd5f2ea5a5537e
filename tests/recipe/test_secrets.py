import re

import pytest

from builder.support.secrets import is_secret, redact, secret_flag_in
from tests.helpers.images import make_layout
from tests.helpers.releases import sglang_tree

pytestmark = pytest.mark.quick

# Put together here, so that no scanner takes this file for a leak.
FILLER = "hunter2" + "Ab3" * 10
SECRETS = [
    {"env": {"HF_TOKEN": "hunter2"}},
    {"env": {"HF_TOKEN_2": "hunter2"}},
    {"env": {"OPENAI_KEY": "hunter2"}},
    {"env": {"GITHUB_PAT": f"ghp_{FILLER}"}},
    {"env": {"DB_PASSWORD": "123456"}},
    {"env": {"DB_PASSWORD": 123456}},
    {"env": {"CACHE": "redis://u:hunter2@h"}},
    {"env": {"CACHE": "redis://:hunter2@h"}},
    {"env": {"NOTE": f"hf_{FILLER}"}},
    {"env": {"NOTE": f"use sk-{FILLER}"}},
    {"env": {"NOTE": FILLER}},
    {"env": {"DSN": "host=db password=hunter2"}},
    {"env": {"HEADERS": f"Authorization: Bearer {FILLER}"}},
    {"profiles": {"x": {"env": {"wandb_api_key": "hunter2"}}}},
    {"profiles": {"x": {"args": ["--api-key=hunter2"]}}},
    {"profiles": {"x": {"args": ["--api-key hunter2"]}}},
    {"profiles": {"x": {"args": ["--admin-api-key", "hunter2"]}}},
    {"profiles": {"x": {"args": ["--config", '{"password": "hunter2"}']}}},
    {"profiles": {"x": {"args": ["--served-model-name", f"ghp_{FILLER}"]}}},
    {"aiter": {"git": "https://me:hunter2@example.test/aiter"}},
    {"accept": {"findings": [{"kind": "nan", "reason": f"see https://example.test/1?token={FILLER}"}]}},
]
INNOCENT = {
    "MAX_TOKENS": "4096",
    "MAX_TOKEN": "4096",
    "EOS_TOKEN": "</s>",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_TOKEN_PATH": "/run/secrets/hf",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    "CACHE_KEY": "model_v2",
    "AITER_COMMIT": "7d604afe5fa7efba63c0dce323b95d9daf2db112",
    "MODEL": "amd/Qwen3-235B-A22B-Instruct-2507-MXFP4",
    "ARCHITECTURE": "DeepseekV3ForCausalLMNextN",
    "ENDPOINT": "redis://cache:6379/0",
}


@pytest.mark.parametrize("sections", SECRETS)
def test_a_secret_is_refused_without_being_shown(toy, sections):
    toy.set(**sections)
    result = toy.run("build", "--json", code=2)
    assert "looks like a secret" in result.err and "toy.toml" in result.err
    assert not re.search("hunter2|123456", result.err + result.out)


def test_innocent_names_and_values_still_build(toy):
    toy.set(env=INNOCENT, profiles={"x": {"args": ["--max-total-tokens", "8192", "--tokenizer-mode=auto"]}})
    toy.build()


@pytest.mark.upstream
def test_of_sglangs_own_flags_and_variables_only_the_credentials_are_refused():
    package = sglang_tree().package_folder
    arguments = (package / "srt/server_args.py").read_text()
    flags = {"--" + name.replace("_", "-") for name in re.findall(r"^    (\w+): ", arguments, re.MULTILINE)}
    variables = set(re.findall(r"^    ([A-Z]\w+) = Env", (package / "srt/environ.py").read_text(), re.MULTILINE))
    assert len(flags) > 300 and len(variables) > 300
    for value in ("4096", "auto"):
        refused = {flag for flag in flags if secret_flag_in([flag, value])}
        assert refused == {"--api-key", "--admin-api-key", "--ssl-keyfile-password"}
        assert {name for name in variables if is_secret(name, value)} == set()


def test_what_a_base_or_a_log_holds_is_hidden(toy, tmp_path):
    other = make_layout(tmp_path / "other", [{"a": ""}], settings={"Env": [f"NOTE=hf_{FILLER}", "PASSWORD=hunter2"]})
    said = toy.run("diff", toy.base, other).out
    assert "NOTE" in said and "hunter2" not in said
    assert (
        redact("ServerArgs(api_key='hunter2', max_total_tokens=9)")
        == "ServerArgs(api_key='(hidden)', max_total_tokens=9)"
    )
