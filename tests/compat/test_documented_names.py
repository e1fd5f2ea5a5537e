"""What the docs show works: today's docs, and the commands, flags and API of the last release."""

import dataclasses
import json
import re
import shlex
import typing
from pathlib import Path

import pytest

from builder import api
from builder.cli.main import COMMANDS, parser_for
from tests.compat.record_interface import interface
from tests.helpers.tools import PROJECT

pytestmark = pytest.mark.quick

RELEASED = json.loads((Path(__file__).with_name("5d2df30") / "interface.json").read_text())
PAGES = {path: path.read_text() for path in (*PROJECT.glob("*.md"), *PROJECT.glob("docs/**/*.md"))}


def test_every_released_command_keeps_its_flags():
    today = interface()["commands"]
    for command, flags in RELEASED["commands"].items():
        assert set(flags.split()) <= set(today[command].split()), command


def test_every_released_function_takes_the_calls_that_it_took():
    today = interface()["api"]
    for name, signature in RELEASED["api"].items():
        old_positional, _, old_keywords = (part.split() for part in signature.partition("*"))
        positional, _, keywords = (part.split() for part in today[name].partition("*"))
        assert len(positional) >= len(old_positional), name
        assert all(new in (old, f"{old}=") for old, new in zip(old_positional, positional, strict=False)), name
        assert set(old_keywords) <= {*positional, *keywords}, name
        added = {*positional, *keywords} - {*old_positional, *old_keywords}
        assert all(word.endswith("=") for word in added), name


def shown_commands():
    """Those in blocks of shell, which a reader would paste."""
    for text in PAGES.values():
        for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL):
            for line in re.findall(r"^dayzero (.*)", block.replace("\\\n", ""), re.MULTILINE):
                yield shlex.split(line, comments=True)


def test_every_command_in_the_docs_parses():
    commands = list(shown_commands())
    assert len(commands) > 20
    for words in commands:
        parser_for(words[0]).parse_args(words)


def test_every_flag_that_the_docs_give_a_command_is_one_of_its_own():
    flags = interface()["commands"]
    spans = [span for text in PAGES.values() for span in re.findall(r"`(?:dayzero )?([a-z]+ [^`\n]*--[^`\n]*)`", text)]
    spans = [span for span in spans if span.split()[0] in COMMANDS]
    assert len(spans) > 30
    for span in spans:
        first, second, *_ = span.split()
        own = flags.get(f"{first} {second}", flags[first]).split()
        assert set(re.findall(r"(?<![\w=-])--[a-z-]+", span)) <= set(own), span


def attributes_of(kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return {*dir(kind), *fields}


def test_each_result_has_what_the_api_page_says():
    page = PAGES[PROJECT / "docs/reference/api.md"]
    rows = re.findall(r"^\| (`[a-z_]+\(.*?) \| .*? \| (.*) \|$", page, re.MULTILINE)
    assert len(rows) > 25
    for calls, result in rows:
        kinds = [typing.get_type_hints(getattr(api, name))["return"] for name in re.findall(r"`(\w+)\(", calls)]
        known = set().union(*map(attributes_of, kinds))
        assert set(re.findall(r"`([a-z_]+)`", result)) - set(api.__all__) - set(COMMANDS) <= known, calls


def anchors_of(text):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", text, flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_in_the_docs_leads_somewhere():
    broken = []
    for page, text in PAGES.items():
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", text):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target.read_text())):
                broken.append(f"{page.relative_to(PROJECT)}: {link}")
    assert broken == []
