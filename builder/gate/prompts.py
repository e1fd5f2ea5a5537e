"""The gate's prompts. They are plain continuations, so they need no chat template."""

import random

KNOWN_ANSWERS = (
    ("The capital of Japan is Tokyo. The capital of Italy is Rome. The capital of France is", "Paris"),
    ("3 + 4 = 7\n10 + 6 = 16\n20 + 22 =", "42"),
    ("Monday, Tuesday, Wednesday, Thursday,", "Friday"),
    ("The opposite of hot is cold. The opposite of up is down. The opposite of left is", "right"),
)
COUNTING = tuple(f"Counting up: {', '.join(map(str, range(start, start + 12)))}," for start in (1, 101, 500))
LOOPING = (
    "All work and no play makes Jack a dull boy. " * 4,
    "The months of the year, over and over: January, February, March, April,",
)
# Easy to predict, so that a working draft model gets its deepest steps accepted.
DECODING = (
    *COUNTING,
    *(f"The {n} times table:\n" + "".join(f"{n} x {i} = {n * i}\n" for i in range(1, 5)) for n in (3, 7)),
    *LOOPING,
    "SQUARES = [\n" + "".join(f"    ({i}, {i * i}),\n" for i in range(1, 6)),
)


def long_context(words: int, seed: int = 0) -> tuple[str, str]:
    """A text of about so many words with one fact early in it, and that fact. Two seeds share no long prefix."""
    rng, code = random.Random(seed), "739214"
    things, places = (
        ("ledger", "lantern", "map", "kettle", "compass"),
        ("attic", "cellar", "garden", "library", "harbour"),
    )
    lines = [f"The {rng.choice(things)} was left in the {rng.choice(places)} again." for _ in range(words // 8)]
    lines.insert(len(lines) // 5, f"The access code of the north vault is {code}.")
    question = "Question: What is the access code of the north vault?\nAnswer: The access code of the north vault is"
    return f"{' '.join(lines)}\n{question}", code


def wrong_answer(text: str, answer: str) -> str | None:
    return None if answer.lower() in text.lower() else f"expected {answer!r}, got {text[:60]!r}"
