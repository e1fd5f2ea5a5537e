"""aiter's own merge and lookups, cut out of its files and run on the CPU, beside ours."""

import ast
import ctypes
import functools
import inspect
import logging
import os
import random
import re
from collections import Counter
from types import SimpleNamespace
from unittest.mock import MagicMock

import pandas

from builder.patches.patched_tree import PatchedTree
from builder.recipe.sources.tree import folder_tree
from builder.recipe.upstreams import AITER
from builder.tables.aiter_files import files_in_source
from builder.tables.aiter_tables import AiterTables
from builder.tables.kinds import BF16, KINDS, MOE
from builder.tables.lookup import TunedKeys
from builder.tables.pinned_aiter import facts_from_files
from tests.helpers.tools import sh, tool

GPUS = [("gfx950", 256), ("gfx942", 304), ("gfx942", 80)]
_QUIET = logging.Logger("aiter", logging.ERROR)


class _LookedUp(BaseException):
    pass


def tables_of(root, gpu, units):
    return AiterTables(files_in_source(PatchedTree(folder_tree(AITER, root))), gpu, units)


def _compiled_padding(aiter, folder):
    source = aiter.files.text(aiter.files.beside("csrc/py_itfs_cu/gemm_common.cu"))
    source = re.sub(r"(?m)^#include.*", "", source).replace("int getPaddedM", 'extern "C" int getPaddedM')
    source = source[: re.search(r"(?s)int getPaddedM.*?\n}", source).end()]
    (folder / "padding.cpp").write_text("#include <climits>\n" + source)
    sh(tool("c++"), "-shared", "-fPIC", "-o", folder / "padding.so", folder / "padding.cpp")
    return ctypes.CDLL(str(folder / "padding.so")).getPaddedM


def _merged(aiter, root, folder):
    """The values that the lookups take their files from."""
    code = re.search(r"(?s)# config_env start.*# config_env end", aiter.files.text("jit/core.py"))[0]
    names = {"os": os, "re": re, "functools": functools, "logger": _QUIET, "AITER_ROOT_DIR": root}
    names["mp_lock"] = lambda path, write: write()
    code = re.sub(r"(?m)^( +)from aiter.* import gfx_from_cu_num", r"\1gfx_from_cu_num = _gfx_of", code)
    exec(code.replace("/tmp/", f"{folder}/"), names := names | {"_gfx_of": _gfx_of})
    return {name: value for name, value in names.items() if name.startswith("AITER_CONFIG")}


def _gfx_of(units):
    return "gfx950" if int(units) == 256 else "gfx942"


def _module(source, known, wanted):
    """The functions whose names match, and the plain values. Every other name is a mock."""
    body = []
    for node in ast.parse(re.sub(r"(?m)^( +)from aiter\S* import \w+$", r"\1pass", source)).body:
        if isinstance(node, ast.FunctionDef) and re.fullmatch(wanted, node.name):
            node.decorator_list = [each for each in node.decorator_list if not node.args.args]
            if node.name == "get_2stage_cfgs":
                last = next(n for n, each in enumerate(node.body) if ast.unparse(each).startswith("cfg = "))
                node.body = [*node.body[: last + 1], *ast.parse("return cfg").body]
            body.append(node)
        elif isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(
            node.value, ast.Constant | ast.Dict | ast.List
        ):
            body += [node] * all(not isinstance(each, ast.Attribute | ast.Lambda) for each in ast.walk(node))
    module = ast.Module(body, [])
    used = {node.id for node in ast.walk(module) if isinstance(node, ast.Name)}
    names = {name: MagicMock() for name in used if name not in __builtins__} | known
    exec("from __future__ import annotations\n" + ast.unparse(module), names)
    return names


class RealLookups:
    def __init__(self, root, aiter, folder):
        self.aiter, self._types = aiter, MagicMock(bf16="torch.bfloat16", fp16="torch.float16", i8="torch.int8")
        self._known = _merged(aiter, root, folder) | {
            "os": os,
            "pd": pandas,
            "functools": functools,
            "dtypes": self._types,
            "AITER_LOG_TUNED_CONFIG": 0,
            **dict.fromkeys(("get_gfx", "get_gfx_runtime"), lambda: aiter.gpu),
            "get_cu_num": lambda: aiter.compute_units,
            "get_padded_m": _compiled_padding(aiter, folder),
            "gfx_from_cu_num": _gfx_of,
            "torch": MagicMock(bfloat16="torch.bfloat16", empty=lambda *_, **__: None),
            "logger": _QUIET,
            "is_flydsl_available": lambda: True,
            "aiter": SimpleNamespace(ops=MagicMock(), logger=_QUIET),
            "print": lambda *_: None,
        }

    @functools.cache  # noqa: B019
    def _code(self, name):
        kind = KINDS[name]
        if kind == MOE:
            return _module(self.aiter.files.text("fused_moe.py"), self._known, "get_2stage_cfgs|get_padded_M|nextPow2")
        code = _module(self.aiter.files.text(kind.entry[0]), self._known, rf"get_\w*config\w*|{kind.entry[1]}")

        def ending(lookup):
            def look_up(*arguments, **options):
                raise _LookedUp(lookup(*arguments, **options))

            return look_up

        code.update({name: ending(f) for name, f in code.items() if re.fullmatch(r"get_\w*config(_\w+)?", name)})
        return code

    def time_of(self, kind, cells):
        """Of the row that aiter finds, or None."""
        row, code = None, self._code(kind.name)
        values = {
            name: int(cell) if cell.isdigit() else {"True": True, "False": False}.get(cell, cell)
            for name, cell in cells.items()
        }
        if kind == MOE:
            values |= {"activation": values["act_type"], "token": code["get_padded_M"](values["token"])}
            needed = inspect.signature(code["get_2stage_cfgs"]).parameters.items()
            row = code["get_2stage_cfgs"](
                **{n: values.get(n, 0) for n, p in needed if n in values or p.default is p.empty}
            )
            return row and float(row["us"])
        try:
            self._call(kind, code, values)
        except _LookedUp as found:
            (row,) = found.args
        except (AssertionError, KeyError) as error:  # only for a miss that has no default either
            assert re.search("no solution|^'libtype'$", str(error))
        return float(row["us"]) if row and "us" in row else None

    def _call(self, kind, code, values):
        if kind.name == BF16.name:
            return code["get_GEMM_A16W16_config"](*(values[name] for name in kind.key_columns[1:]))
        batch, k = [values["B"]] if "B" in values else [], values["K"] // (2 if "a4w4" in kind.name else 1)
        self._types.fp8 = dtype = values.get("q_dtype_w", "torch.float8_e4m3fn")
        x = SimpleNamespace(shape=[*batch, values["M"], k], dtype=dtype, device=None, numel=lambda: values["M"] * k)
        weights = SimpleNamespace(shape=[*batch, values["N"], k], dtype=dtype)
        scales = [] if kind.name.startswith("bf16") else [MagicMock(), MagicMock()]
        return code[kind.entry[1]](x, weights, *scales)


def agreement(root, gpu, units, folder, context, misses=300):
    """The count of lookups and of hits for each kind, and the keys on which aiter and we differ."""
    aiter, rng, counts, differing = tables_of(root, gpu, units), random.Random(0), Counter(), []
    real = RealLookups(root, aiter, folder)
    facts = facts_from_files(aiter.files, [], units, context, gpu)
    moe = TunedKeys(facts.own_keys, facts.rules)
    for kind in (kind for kind in aiter.kinds.values() if kind.name in KINDS):
        rows = {
            kind.key_of(row.cells): row
            for t in aiter.tables(kind)
            for row in t.rows
            if aiter.is_for_this_gpu(row) and not row.tag
        }
        if not rows or (kind.is_gemm and aiter.pads(kind) is None) or ("a4w4" in kind.name and gpu == "gfx942"):
            continue
        keys, merged = list(rows), rows if kind == MOE else aiter.own_rows(kind)
        for cells in map(kind.cells_of, rng.choices(list(rows), k=misses)):
            other = rng.choice(kind.key_columns[1:])
            cells[other] = kind.cells_of(rng.choice(list(rows)))[other]
            cells[kind.batch_column] = str(rng.randrange(1, 2 ** rng.randrange(1, 19) + 1))
            keys.append(kind.key_of(cells))
        for key in keys:
            if kind == MOE:
                found = moe.find((key[0], str(moe.rules.bucket(int(key[1]))), *key[2:]))
            else:
                found = next((tried for tried in aiter.keys_tried(kind, key) if tried in merged), None)
            ours, theirs = found and float(merged[found].cells["us"]), real.time_of(kind, kind.cells_of(key))
            counts.update({(kind.name, "lookups"): 1, (kind.name, "hits"): theirs is not None})
            if ours != theirs and not (ours and theirs and abs(ours - theirs) < 1e-6):
                differing.append((kind.name, key, ours, theirs))
    return counts, differing
