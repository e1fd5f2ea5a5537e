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
# Hard to predict, so that even a good draft model has drafts rejected at every depth.
_OPENINGS = (
    "The lighthouse keeper of {place} opened the letter at last, and",
    "My grandmother, who grew up in {place}, never made soup without",
    "When the committee finally met in {place}, nobody",
    "The strangest thing that {name} saw in {place} was",
    "Dear {name},\n\nYou will hardly believe what happened here last week.",
    "A traveller's notes on {place}, day three:",
    "{name} had three reasons to learn the cello, and the oddest was",
    "From the minutes of the {place} gardening club:",
    "Nobody in {place} could agree on why the bridge",
    "An honest review of the only bakery in {place}:",
    "{name} put down the telescope and said,",
    "The history of the salt trade in {place} begins with",
    "What I wish I had known before I moved to {place}:",
    "The detective looked round {name}'s kitchen and noticed",
    "In the year that the river froze, the children of {place}",
    "Interviewer: How did you become a beekeeper?\n{name}:",
    "A poem about the night train to {place}\n\n",
    "The robot that {name} built had one bad habit:",
    "Some advice for anyone who plans to restore an old boat in {place}:",
    "On the morning of the election, the mayor of {place}",
    "{name}'s theory about why cats sit in boxes is that",
    "The museum in {place} has a room that is always locked, because",
    "After forty years at sea, {name} came home and found",
    "An essay against tidiness, by {name}\n\nIt is often said that",
    "The recipe that won first prize at the {place} fair calls for",
    "Log of the expedition, written by {name} at the second camp:",
    "Two old friends met by chance in {place}, and argued about",
    "The best teacher that {name} ever had used to",
    "A guide to the birds of {place}. Chapter one.",
    "It was already dark when the shop in {place}",
    "Here is the plot of the novel that {name} never finished.",
    "The weather in {place} that summer was so odd that",
)
_NAMES = ("Anna", "Tomas", "Priya", "Omar", "Mei", "Lucia", "Kofi", "Ingrid", "Daniel", "Yuki")
_PLACES = ("Lisbon", "Bergen", "Quito", "Tunis", "Osaka", "Perth", "Galway", "Odessa", "Halifax", "Mombasa")

_THINGS = ("ledger", "lantern", "map", "kettle", "compass")
_ROOMS = ("attic", "cellar", "garden", "library", "harbour")
ACCESS_CODE = "739214"
PARAGRAPH_WORDS = 40


def open_ended(count: int, rng: random.Random) -> list[str]:
    openings: list[str] = []
    while len(openings) < count:
        openings += rng.sample(_OPENINGS, len(_OPENINGS))
    return [opening.format(name=rng.choice(_NAMES), place=rng.choice(_PLACES)) for opening in openings[:count]]


def long_text(words: int, seed: int) -> str:
    """A text of about so many words, with one fact early in it. Two seeds share no long prefix.

    Every paragraph has the same words, and so the same number of tokens.
    """
    rng = random.Random(seed)
    lines = []
    for _ in range(words // PARAGRAPH_WORDS):
        pairs = zip(rng.sample(_THINGS, len(_THINGS)), rng.sample(_ROOMS, len(_ROOMS)), strict=True)
        lines += [f"The {thing} was left in the {room} again." for thing, room in pairs]
    lines.insert(len(lines) // 5, f"The access code of the north vault is {ACCESS_CODE}.")
    return " ".join(lines)


def long_context(words: int, seed: int = 0) -> tuple[str, str]:
    """A long text that ends in a question about its fact, and the answer."""
    question = "Question: What is the access code of the north vault?\nAnswer: The access code of the north vault is"
    return f"{long_text(words, seed)}\n{question}", ACCESS_CODE


def wrong_answer(text: str, answer: str) -> str | None:
    return None if answer.lower() in text.lower() else f"expected {answer!r}, got {text[:60]!r}"
