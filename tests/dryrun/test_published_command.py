import random
import shlex

import pytest

from builder.new.published_command import MAX_SIZE, profiles_from_command
from builder.runners.server.profile import Profile, Speculation
from builder.support.errors import BadInput

pytestmark = pytest.mark.quick

SCRIPT = """#!/bin/bash
export SGLANG_USE_AITER=1 HIP_VISIBLE_DEVICES=0,1 HF_TOKEN=hf_abcdefghijklmnopqrstuvwxyz01234567
TP=${TP:-4}
SPECULATION=(
  --speculative-algorithm EAGLE  # the model's own layer
  --speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4
)
python3 -m sglang.launch_server \\
  --model-path $MODEL --port=$PORT \\
  --tensor-parallel-size=$TP \\
  "${SPECULATION[@]}" \\
  --model-loader-extra-config '{"enable_multithread_load": true}' > server.log 2>&1 &
"""
PROFILE = Profile(
    "published",
    4,
    speculation=Speculation(3, 1, 4),
    args=("--model-loader-extra-config", '{"enable_multithread_load": true}'),
    env={"SGLANG_USE_AITER": "1"},
)


@pytest.fixture
def read(tmp_path):
    def profiles(content, notes=None):
        file = tmp_path / "launch.sh"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return profiles_from_command(file, [] if notes is None else notes)

    return profiles


@pytest.mark.parametrize(
    "content",
    [
        SCRIPT,
        SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"),
        SCRIPT.encode("utf-16"),
        SCRIPT.replace("\n", "  \n\n"),
        f"# How to serve\n\nIt's quick:\n\n```bash\n{SCRIPT}```\n",
        SCRIPT.replace("python3 -m sglang.launch_server", "sglang serve"),
    ],
    ids=["clean", "windows", "utf-16", "blank-rows", "markdown", "serve"],
)
def test_a_script_as_people_save_it(read, content):
    assert read(content) == [PROFILE]


def test_a_docker_line_gives_its_variables_and_no_secret(read):
    notes = []
    line = "docker run -e AITER_ONLINE_TUNE=0 image sglang serve --model m --tp 8 --dp 2 --api-key sesame"
    assert read(line, notes) == [Profile("published", 8, 2, env={"AITER_ONLINE_TUNE": "0"})]
    assert "--api-key" in notes[0] and "sesame" not in notes[0]


def test_each_launch_is_a_profile(read):
    profiles = read("sglang serve --tp 8\nsglang serve --tp 4\n")
    assert [(profile.name, profile.tp) for profile in profiles] == [("published", 8), ("published-2", 4)]


def test_any_quoted_words_come_through(read):
    chance = random.Random(14)
    for _ in range(200):
        values = ["a" + "".join(chance.choices("ab {}'\":,=#é", k=chance.randrange(9))) for _ in range(3)]
        words = tuple(word for place, value in enumerate(values) for word in (f"--flag-{place}", value))
        assert read(f"sglang serve {shlex.join(words)}")[0].args == words


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("vllm serve model", "no launch command"),
        ("sglang serve --tp $GPUS", r"value to \$GPUS"),
        ("sglang serve --chat-template $(touch ran)", "value to"),
        ("sglang serve --tp eight", "'eight'"),
        ("sglang serve --chat-template 'open", "cannot be read"),
        ("A=xxxxxxxx\n" + 'A="$A$A$A$A"\n' * 40 + "sglang serve", "over"),
        ("#" * (MAX_SIZE + 1), "limit"),
    ],
    ids=["none", "unset", "substitution", "size", "quote", "growth", "large"],
)
def test_what_cannot_be_read_is_named(read, content, words):
    with pytest.raises(BadInput, match=words) as raised:
        read(content)
    assert "launch.sh" in raised.value.message
