"""Scored replies of a made-up model whose logits differ each time that they are computed, as a quantised one's do."""

import math
import random
from dataclasses import dataclass

from builder.gate.agreement import check_agreement, noise_of
from builder.gate.open_ended import SAMPLINGS, OpenEndedReply, OpenEndedRequest
from builder.gate.sampling import check_sampling
from builder.runners.server.logprobs import GREEDY, Completion, ScoredToken
from tests.helpers.scripted_model import draw

_VOCABULARY = 8
# What a server makes of the sampling that it is asked for.
SAMPLING_FAULTS = {
    "greedy verification": lambda asked: GREEDY,
    "temperature ignored": lambda asked: asked._replace(temperature=1),
    "top_p ignored": lambda asked: asked._replace(top_p=1),
}


@dataclass
class NoisyModel:
    noise: float  # the usual deviation of a logit
    seed: int
    tail: float = 0.5  # the deviation of the noise's logarithm between positions, as when a MoE picks other experts
    verify_noise: float = 1.5  # of the server that speculates, in times the other's
    spacing: float = 1.5  # the mean distance between neighbouring logits

    def __post_init__(self):
        self.rng = random.Random(self.seed)

    def _computed(self, logits, noise):
        noisy = [logit + self.rng.gauss(0, noise) for logit in logits]
        total = math.log(sum(map(math.exp, noisy)))
        return {token: noisy[token] - total for token in sorted(range(len(noisy)), key=lambda token: -noisy[token])}

    def reply(self, length, asked=GREEDY, *, used=None, noisier=1.0, wrong_share=0.0):
        """`used` is the sampling that the server really applies. A wrong token is the runner-up."""
        as_decoded, scored = [], []
        for _ in range(length):
            logits = [0.0]
            while len(logits) < _VOCABULARY:
                logits.append(logits[-1] - self.rng.expovariate(len(logits) ** 0.5 / self.spacing))
            noise = self.noise * self.rng.lognormvariate(0, self.tail)
            decoding, scoring = self._computed(logits, noise * noisier), self._computed(logits, noise)
            token = draw(decoding, *(used or asked), self.rng)
            if self.rng.random() < wrong_share:
                token = list(decoding)[1]
            as_decoded.append(ScoredToken(token, decoding[token], decoding))
            scored.append(ScoredToken(token, scoring[token], scoring))
        return OpenEndedReply(OpenEndedRequest("", length, asked, "alone"), Completion([], [], [], as_decoded), scored)

    def judged(self, greedy_tokens, sampled_tokens, wrong_share=0.0, change_sampling=lambda asked: asked):
        """The results of `agrees-with-no-speculation` and of `sampling`."""
        noise = noise_of([self.reply(greedy_tokens)])
        replies = [self.reply(greedy_tokens, noisier=self.verify_noise, wrong_share=wrong_share)]
        for asked in SAMPLINGS:
            length = sampled_tokens // len(SAMPLINGS)
            replies.append(self.reply(length, asked, used=change_sampling(asked), noisier=self.verify_noise))
        return check_agreement("agrees", replies, noise), check_sampling("sampling", replies, noise)
