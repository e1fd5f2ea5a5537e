"""A program that was written against 378c4f1 finds every name, and may call it as it did."""

import inspect
import pkgutil
import sys
from pathlib import Path

import pytest

from builder.compat.moved import MOVED
from tests.helpers.tools import sh

RELEASED = [line.split() for line in (Path(__file__).parent / "378c4f1/names.txt").read_text().splitlines()[1:]]


def test_every_name_is_there_and_takes_its_arguments():
    for name, *parameters in RELEASED:
        found = pkgutil.resolve_name(name)
        plain = [each for each in parameters if each[0] != "*"]
        if plain and plain == parameters:
            signature = inspect.signature(found)
            positional = [each.strip("=") for each in plain if each[0] != ":"]
            assert list(signature.parameters)[: len(positional)] == positional, name
            required = [each for each in plain if each[-1] != "="]
            signature.bind(*(p for p in required if p[0] != ":"), **{p[1:]: None for p in required if p[0] == ":"})
            assert {each.strip(":=") for each in plain} <= signature.parameters.keys(), name


def test_an_old_module_is_the_new_one_however_it_is_imported():
    program = """
import builder.pipeline.smoking, builder.gate.smoke, builder.tables.table
from builder.moe import table
from builder.pipeline import stages
from builder.rebase.carrying import Job
from builder.bisect.search import Search
from builder.rebase.series_merge import CarryJob
assert builder.pipeline.smoking is builder.gate.smoke and table is builder.tables.table and Job is CarryJob
print(stages.__name__, Search.__module__)
"""
    assert sh(sys.executable, "-c", program) == "builder.build.stages builder.bisect.search.bayesian\n"


def test_each_old_module_can_be_taken_from_its_old_package():
    for old in (old for old in MOVED if ":" not in old):
        package, _, name = f"builder.{old}".rpartition(".")
        exec(f"from {package} import {name} as found", taken := {})
        assert taken["found"].__name__ == f"builder.{MOVED[old]}"


def test_a_name_that_never_was_is_still_an_error():
    with pytest.raises(ImportError):
        from builder.pipeline.smoking import nothing  # noqa: F401


def test_no_alias_leads_to_another_alias():
    assert not {new.partition(":")[0] for new in MOVED.values()} & MOVED.keys()


def test_the_old_schema_rules_still_judge_and_advise():
    from builder.recipe.schema import Choice, ListOf, MapOf, Table, Text, Whole, validate

    from builder.errors import BadInput

    rule = Table({"sizes": MapOf(Text(), ListOf(Whole(1, 8))), "gpu": Choice(("gfx950",))})
    validate({"sizes": {"a": [1]}}, rule, Path("own.toml"))
    with pytest.raises(BadInput, match=r"own.toml: sizes.a\[1\] is 9, but must be a whole number from 1 to 8"):
        validate({"sizes": {"a": [1, 9]}}, rule, Path("own.toml"))


def test_the_old_description_of_a_layer_is_still_taken():
    from builder.image.contents import Contents, layer_entries

    from builder.image.survey import Question, assumed_survey

    survey = assumed_survey(Question(("aiter/configs/model_configs/dayzero_tuned_fmoe.csv",), {}, 256))
    files = {entry.path: entry.data for entry in layer_entries(Contents({}, {"one": {}}, b"rows"), survey)}
    assert b'"one"' in files["/dayzero/profiles.json"] and b"rows" in files.values()
