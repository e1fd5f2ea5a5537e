"""The proof that `patch proof` starts."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from builder.patches.proof_files import PROOF_FORMAT
from builder.recipe.sources.tree import SourceTree

_ADVICE = """
# Call the patched code, and assert what is right. That must fail without the patch, and pass with it:
#     assert some_function("an input") == "the right result", "what is wrong without the patch"
print("the patched modules import; nothing is asserted yet")
"""


def proof_text(tree: SourceTree, paths: Sequence[str]) -> str:
    """It imports the changed modules, but for new ones, which are not there without the patch."""
    top = PurePosixPath(tree.upstream.package).parent
    files = [PurePosixPath(path) for path in paths if path.startswith(tree.upstream.package) and tree.read(path)]
    modules = [file.relative_to(top).with_suffix("").parts for file in files if file.suffix == ".py"]
    names = [".".join(parts).removesuffix(".__init__") for parts in modules if all(map(str.isidentifier, parts))]
    return "".join([f"# format: {PROOF_FORMAT}\n", *(f"import {name}\n" for name in names), _ADVICE])
