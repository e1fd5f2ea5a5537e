"""Knowing a credential by its form or its name, in a manifest, a file, a log or a report."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import import_module
from itertools import pairwise
from typing import Any

_HIDDEN = "(hidden)"
_USERINFO = re.compile(r"(?:(?<=http://)|(?<=https://))[^/\s\"]*@|(?<=://)[^/\s\":@]*:[^/\s\"]*@")
_QUERY = re.compile(r"(https?://[^\s?'\"]+)\?[^\s'\"]*")
# detect-secrets' rules for tokens with an issuer's prefix. Its others guess by entropy or keyword, and fire on sglang.
_SCANNER_RULES = (
    *("azure_storage_key:AzureStorageKeyDetector", "discord:DiscordBotTokenDetector", "npm:NpmDetector"),
    *("github_token:GitHubTokenDetector", "gitlab_token:GitLabTokenDetector", "openai:OpenAIDetector"),
    *("pypi_token:PypiTokenDetector", "sendgrid:SendGridDetector", "slack:SlackDetector", "stripe:StripeDetector"),
    "square_oauth:SquareOAuthDetector",
)
_LONG_WORD = re.compile(r"[A-Za-z0-9_-]{20,}")
# Those that it lacks or is behind on: the hub's first of all.
_ISSUED = re.compile(
    r"""(?<![A-Za-z0-9_/.])(?<![A-Za-z0-9]-)(?:
        gh[pousr]_[A-Za-z0-9]{8,} | github_pat_\w{16,} | glpat-[\w-]{16,} | dckr_pat_[\w-]{16,}
      | hf_[A-Za-z0-9]{20,} | pypi-[\w-]{40,} | npm_[A-Za-z0-9]{30,} | nvapi-[\w-]{20,}
      | sk-(?=[\w-]*[A-Za-z0-9]{16})[\w-]+ | xox[abeprs]-[\w-]{10,} | (?:AKIA|ASIA)[A-Z0-9]{16} | AIza[\w-]{35}
      | eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]* | Bearer\ [\w.~+/=-]{8,}
    ) | -----BEGIN\ [A-Z ]*PRIVATE\ KEY(?:\ BLOCK)?-----(?:\\n|[\s\w+/=:,])*""",
    re.VERBOSE,
)
# As in a URL's query, a connection string, JSON, or the arguments that sglang prints when it starts.
_ASSIGNED = re.compile(r"""(?<![\w-])([\w-]{3,80})(?:=|["']: ?)["']?([^\s"',;&)}]+)""")
_FLAG = re.compile(r"""(?<![\w-])(--[\w-]{3,80})(?: +|["'], ["'])(?!--)([^\s"',;&)}]+)""")

_ALWAYS_SECRET = re.compile(r"PASSWORD|PASSWD|PASSPHRASE|SECRET|APIKEY|CREDENTIALS?")
_SECRET_ENDINGS = frozenset({"TOKEN", "KEY", "PAT", "PASS", "PWD", "AUTH", "AUTHORIZATION"})
# Before TOKEN, KEY or PASS, these speak of a model's tokens, of a lookup or of a compiler.
_INNOCENT_QUALIFIERS = re.compile(
    r"PER|MAX|MIN|NUM|FIRST|LAST|NEXT|NEW|EOS|BOS|PAD|UNK|MASK|STOP|START|END|SPECIAL|IMAGE|DRAFT|INPUT|OUTPUT"
    r"|CACHE|SORT|HASH|LOOKUP|ROUTING|PARTITION|PRIMARY|PUBLIC|FORWARD|SINGLE|FUSION"
)
_SERVICES = re.compile(r"API|ACCESS|PRIVATE|ADMIN|AUTH|LICEN[CS]E|OPENAI|ANTHROPIC|WANDB|HF|AWS|DB|REDIS")
_ABOUT_A_SECRET = frozenset({"FILE", "PATH", "DIR", "NAME", "HEADER", "LENGTH"})
_FREE_TEXT = frozenset({"detail", "details", "text", "evidence", "stopped", "problems", "summary", "message"})
_SWITCH_OR_PATH = re.compile(r"|\(hidden|[01]|true|false|on|off|yes|no|none|null|~?(/[\w.-]+)+/?", re.I)


def redact_userinfo(text: str) -> str:
    return _USERINFO.sub("", text)


@cache
def _scanner_patterns() -> list[re.Pattern[str]]:
    rules = (rule.split(":") for rule in _SCANNER_RULES)
    detectors = (getattr(import_module(f"detect_secrets.plugins.{module}"), name) for module, name in rules)
    return [pattern for detector in detectors for pattern in detector().denylist]


def _token_patterns(text: str) -> Iterator[re.Pattern[str]]:
    """The scanner takes 0.1 s to import, and each of its tokens has a long word of mixed case."""
    yield _ISSUED
    if "_authToken" in text or any(not (w.islower() or w.isupper() or w.isdigit()) for w in _LONG_WORD.findall(text)):
        yield from _scanner_patterns()


def tokens_in(text: str) -> Iterator[re.Match[str]]:
    """What has the form of a token or a private key."""
    for pattern in _token_patterns(text):
        yield from pattern.finditer(text)


def _own_secrets() -> list[str]:
    """Those in our environment, which a job inherits and may print under any name, or none."""
    return [value for name, value in os.environ.items() if len(value) >= 8 and _is_secret_variable(name, value)]


@cache
def _is_secret_variable(name: str, value: str) -> bool:
    return names_a_secret(name) and is_secret_by_name(name, value) and name not in ("PWD", "OLDPWD")


def redact_tokens(text: str) -> str:
    for pattern in _token_patterns(text):
        text = pattern.sub(_HIDDEN, text)
    return redact_userinfo(text)


def redact(text: str) -> str:
    """Drop the user, password and query of every URL in the text, and hide what has the form of a secret."""

    def hidden(found: re.Match[str]) -> str:
        return found[0].removesuffix(found[2]) + _HIDDEN if is_secret_by_name(found[1], found[2]) else found[0]

    for secret in _own_secrets():
        text = text.replace(secret, _HIDDEN)
    text = redact_tokens(_QUERY.sub(r"\1", redact_userinfo(text)))
    return _FLAG.sub(hidden, _ASSIGNED.sub(hidden, text))


def redact_document(value: Any, is_free_text: bool = False) -> Any:
    """A report's JSON. Outside its free text only tokens are hidden, since a name or a setting must stay as it is."""
    if isinstance(value, dict):
        return {name: redact_document(item, name in _FREE_TEXT) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_document(item, is_free_text) for item in value]
    if isinstance(value, str):
        return redact(value) if is_free_text else redact_tokens(value)
    return value


def has_url_credentials(text: str) -> bool:
    return _USERINFO.search(text) is not None


def _words(name: str) -> list[str]:
    """Without numbers, so that HF_TOKEN_2 reads as HF_TOKEN."""
    return re.findall(r"[A-Z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).upper())


def names_a_secret(name: str) -> bool:
    words = _words(name)
    if not words or words[-1] in _ABOUT_A_SECRET:
        return False
    if _ALWAYS_SECRET.search("_".join(words)):
        return True
    return words[-1] in _SECRET_ENDINGS and not (words[:-1] and _INNOCENT_QUALIFIERS.fullmatch(words[-2]))


def _looks_random(value: str) -> bool:
    """Capitals, small letters and digits, well mixed. A commit or a digest has no capitals."""
    if not re.fullmatch(r"[A-Za-z0-9+]{24,}={0,2}", value):
        return False
    runs = [len(re.findall(kind, value)) for kind in ("[A-Z]+", "[a-z]+", "[0-9]+")]
    return min(runs) >= 2 and sum(runs) >= len(value) / 2


def is_secret_by_name(name: str, value: str) -> bool:
    words = _words(name)
    if _SWITCH_OR_PATH.fullmatch(value):
        return False
    if not names_a_secret(name):  # as in HF_TOKEN_PROD
        return not _SECRET_ENDINGS.isdisjoint(words) and bool(re.fullmatch(r"(?=.*\d)[A-Za-z0-9]{16,}", value))
    if _ALWAYS_SECRET.search("_".join(words)) or any(map(_SERVICES.fullmatch, words)):
        return True
    if words[-1] == "TOKEN":
        return not re.fullmatch(r"[\[(]?[\d.]+\]?", value)  # a count, a list of counts, or a time
    return not re.fullmatch(r"[a-z_]{1,15}|\d{1,5}", value)  # KEY and PASS have many everyday meanings


def holds_a_secret(text: str) -> bool:
    """By the text's form alone."""
    if has_url_credentials(text) or any(tokens_in(text)):
        return True
    return any(is_secret_by_name(name, value) for name, value in _ASSIGNED.findall(text))


def is_secret(name: str, value: str) -> bool:
    """Whether a variable, or a flag with its value, is a credential."""
    return holds_a_secret(value) or _looks_random(value) or is_secret_by_name(name, value)


def secret_flag_in(arguments: Sequence[str]) -> str | None:
    """The flag that is given a credential, whether its value follows a blank, a `=`, or stands in the next item."""
    words = [word.strip("'\"") for argument in arguments for word in re.sub(r"(--[\w-]+)=", r"\1 ", argument).split()]
    for flag, value in pairwise(words):
        if re.fullmatch(r"--[\w-]+", flag) and not value.startswith("--") and is_secret(flag, value):
            return flag
    return None
