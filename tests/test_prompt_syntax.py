"""Parsing prompt weights and BREAK, and splitting a prompt into chunks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sigmaserve_models.prompt_syntax import (
    PromptSyntaxError,
    check_syntax,
    count_tokens,
    parse_prompt,
    remove_syntax,
    split_chunks,
)

FRAGMENTS = [*"()[]:|\\#a, \n", "1.2", "0.0", "9", "BREAK", "AND"]


def tokenize(text):
    return [ord(character) for character in text if not character.isspace()]


def get_spans(text, syntax):
    (spans,) = parse_prompt(text, syntax)
    return [(span.text, round(span.weight, 4)) for span in spans]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a (red:1.3) fox", [("a ", 1), ("red", 1.3), (" fox", 1)]),
        ("(a: .5 )(b:2.0)(c:-1.0)", [("a", 0.5), ("b", 2), ("c", -1)]),
        ("((a:1.5) b:0.5)", [("a", 0.75), (" b", 0.5)]),
        ("((a:1.5))", [("(", 1), ("a", 1.5), (")", 1)]),
        ("(fox (animal) 16:9:1.2)", [("fox (animal) 16:9", 1.2)]),
        ("(a:0.0) b", [("a", 0), (" b", 1)]),
        ("un(believ:1.0)able", [("unbelievable", 1)]),
    ],
)
def test_weighted_syntax_applies_explicit_weights(text, expected):
    assert get_spans(text, "weighted") == expected


@pytest.mark.parametrize(
    "text",
    [
        *("", "(16:9)", "(a:2)", "(a:2.1)", "(a:-40.5)", "(a:1.2.3)", "(a) [b] ((c))", "(a:1.2", "a:1.2)", r"\(a\)"),
        *("[a|b] [a:b:0.5] AND #1", "break BREAKFAST"),
    ],
)
def test_weighted_syntax_keeps_other_text(text):
    check_syntax(text, "weighted")
    assert remove_syntax(text, "weighted") == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(a) ((b)) [c]", [("a", 1.1), (" ", 1), ("b", 1.21), (" ", 1), ("c", 0.9091)]),
        ("(16:9)", [("16", 9)]),
        ("((a:1.3) [b])", [("a", 1.43), (" ", 1.1), ("b", 1)]),
        ("(a[b)c]", [("a", 1.1), ("b", 1), ("c", 0.9091)]),
        (r"(a \(b\)) \[c\] \\", [("a (b)", 1.1), (" [c] \\", 1)]),
        ("((a) b", [("(", 1), ("a", 1.1), (" b", 1)]),
        ("a) b:1.2) c] [d", [("a) b:1.2) c] [d", 1)]),
        ("a # [b|c]\nd", [("a \nd", 1)]),
    ],
)
def test_a1111_syntax_applies_all_emphasis(text, expected):
    check_syntax(text, "a1111")
    assert get_spans(text, "a1111") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *[(text, "prompt editing") for text in ("[a:b:0.5]", "[a: 3 ]", "[(a:2)::1e1]")],
        *[(text, "alternation") for text in ("[a|b]", "[a|(b:1.1)]", "[fe|]male")],
        ("a AND b", "composition"),
        ("a fox :1.5 ", "whole prompt"),
        ("(year:2024)", "weight of 2024, beyond the limit of ±100"),
        (f"((a:{'9' * 400}):0)", "weight of nan"),
    ],
)
def test_unsupported_a1111_construct_is_rejected(text, message):
    with pytest.raises(PromptSyntaxError, match=message):
        check_syntax(text, "a1111")
    check_syntax(text, "literal")


@pytest.mark.parametrize("text", ["a|b [c]", r"[a\|b]", "[a:b]", "[a:3", "[(a:2)]", "SANDY and", "a fox, 16:9"])
def test_text_that_resembles_a_construct_is_accepted(text):
    check_syntax(text, "a1111")


def test_negative_prompt_has_no_composition():
    check_syntax("a AND b:1.5", "a1111", is_negative=True)


@pytest.mark.parametrize(
    ("text", "lengths", "token_count"),
    [
        ("", [0], 0),
        ("a" * 75, [75], 75),
        ("a BREAK bb", [1, 2], 77),
        ("a" * 75 + " BREAK b", [75, 1], 76),
        ("BREAK a BREAK BREAK b BREAK", [0, 1, 0, 1], 226),
        ("a BREAK BREAK", [1, 0], 150),
        ("(a BREAK b:1.2)", [1, 1], 76),
        ("a" * 55 + "," + "b" * 20, [75, 1], 76),  # No syntax.
        ("(" + "a" * 55 + ":1.1)," + "b" * 20, [56, 20], 95),
        ("(" + "a" * 54 + ":1.1)," + "b" * 21, [75, 1], 76),  # The comma is not among the last 20 tokens.
        ("(" + "a" * 70 + ":1.1),bbbb,c", [75, 2], 77),  # The chunk ends before a comma anyway.
    ],
)
def test_chunks_end_at_break_or_at_a_recent_comma(text, lengths, token_count):
    assert [len(chunk) for chunk in split_chunks(text, "weighted", tokenize, 75)] == lengths
    assert count_tokens(text, "weighted", tokenize, 75) == token_count


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join), st.sampled_from(["weighted", "a1111"]))
def test_chunks_hold_every_token_and_differ_from_literal_only_if_text_changes(text, syntax):
    chunks, plain_text = split_chunks(text, syntax, tokenize, 4), remove_syntax(text, syntax)
    assert [token.id for chunk in chunks for token in chunk] == tokenize(plain_text)
    assert max(map(len, chunks)) <= 4
    assert (chunks == split_chunks(text, "literal", tokenize, 4)) == (plain_text == text)


def test_deep_nesting_needs_no_recursion():
    depth = 20_000
    text = "(a" * depth + ":1.0)" * depth
    check_syntax(text, "a1111")
    assert get_spans(text, "a1111") == [("a" * depth, 1)]
    with pytest.raises(PromptSyntaxError, match="weight of inf"):
        check_syntax("(" * depth + "(a:1.0)" + ")" * depth, "a1111")
