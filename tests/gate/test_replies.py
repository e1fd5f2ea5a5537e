import pytest

from builder.gate import prompts
from builder.gate.replies import flaws_in
from builder.runners.server.client import Reply

pytestmark = pytest.mark.quick

SOUND = " ".join(map(str, range(100, 200)))


@pytest.mark.parametrize(
    ("ending", "replies", "fails"), [("0 + 1" * 27, 1, False), ("0 + 1" * 27, 2, True), (" the" * 27, 1, True)]
)
def test_a_phrase_may_loop_in_one_reply_as_a_real_models_does_but_no_word_may_stutter(ending, replies, fails):
    texts = [SOUND + ending] * replies + [SOUND] * (len(prompts.DECODING) - replies)
    assert bool(flaws_in(prompts.DECODING, [Reply(text, {}, 0, ((0, 1), (1, 256))) for text in texts])) == fails
