"""Parsing, and telling where the parser's tree is not what bash would read."""

import re
from itertools import pairwise

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

_ON_ONE_LINE = ("command", "declaration_command", "redirected_statement", "file_redirect", "variable_assignment")
_SPACE = re.compile(rb"([ \t]|\\\n)*")


def parse(text: str) -> Node:
    return Parser(Language(tree_sitter_bash.language())).parse(text.encode()).root_node


def first_error(node: Node) -> Node:
    return next((first_error(child) for child in node.children if child.has_error or child.is_missing), node)


def is_misread(node: Node) -> bool:
    """The parser passes over a line's end, an escaped space or a comment in some places where they count."""
    data = node.text or b""
    following = node.next_sibling
    if following and following.type == "comment" and following.start_byte == node.end_byte:
        return node.type in _ON_ONE_LINE  # in a word, # starts no comment
    if node.type not in _ON_ONE_LINE:
        return False
    for left, right in pairwise(node.children):
        gap = data[left.end_byte - node.start_byte : right.start_byte - node.start_byte]
        if left.type == "comment" or not _SPACE.fullmatch(gap):
            return True
    return any(is_misread(child) for child in node.children if child.type == "file_redirect")
