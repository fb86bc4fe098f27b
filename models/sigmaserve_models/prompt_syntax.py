"""Prompt weights and BREAK, with A1111's meaning. Every function takes linear time, and none imports torch."""

import re
from collections.abc import Callable, Iterator
from itertools import accumulate, groupby
from typing import NamedTuple

from sigmaserve_models.info import PromptSyntax

MAX_WEIGHT = 100.0  # Of nested brackets together. Far larger weights overflow fp16.
_MAX_WEIGHTED_MULTIPLIER = 2.0
_EMPHASIS = 1.1
# A full chunk ends at its last comma instead, if that is among this many final tokens.
_COMMA_BACKTRACK = 20

_NUMBER = r"[+-]?(?:[0-9]++(?:\.[0-9]*+)?|\.[0-9]++)"
_WEIGHTED_DELIMITERS = rf"[()]|:\s*+{_NUMBER}\s*+\)|\bBREAK\b"
_DELIMITERS = {
    "weighted": re.compile(f"({_WEIGHTED_DELIMITERS})"),
    "a1111": re.compile(rf"({_WEIGHTED_DELIMITERS}|[\[\]]|\\[()\[\]\\|]?)"),
}
_TRAILING_NUMBER = re.compile(rf":\s*+({_NUMBER}(?:[eE][+-]?[0-9]++)?)\s*+\Z")
_OPENERS = {")": "(", "]": "["}

Tokenize = Callable[[str], list[int]]  # Adds no special tokens.


class PromptSyntaxError(ValueError):
    """The message continues a sentence that starts with the name of the field."""


class Span(NamedTuple):
    text: str
    weight: float


class Token(NamedTuple):
    id: int
    weight: float


def parse_prompt(text: str, syntax: PromptSyntax) -> list[list[Span]]:
    """Return the sections between BREAKs, each as its non-empty runs of equal weight."""
    if syntax == "literal":
        return [[Span(text, 1.0)] if text else []]
    parts = _split_parts(text, syntax)
    multipliers: dict[int, float] = {}  # By the index of each bracket that is not text.
    for start, end in _match_brackets(parts):
        if (multiplier := _get_multiplier(parts[end], syntax)) is not None:
            multipliers[start] = multipliers[end] = multiplier

    products = {"(": [1.0], "[": [1.0]}  # The two kinds of brackets nest independently.
    sections: list[list[Span]] = [[]]
    for index, part in enumerate(parts):
        if index in multipliers and part in products:
            products[part].append(products[part][-1] * multipliers[index])
        elif index in multipliers:
            products[_OPENERS[part[-1]]].pop()
        elif part == "BREAK":
            sections.append([])
        elif content := part.removeprefix("\\") if index % 2 else part:
            sections[-1].append(Span(content, products["("][-1] * products["["][-1]))
    return [_merge_spans(spans) for spans in sections]


def remove_syntax(text: str, syntax: PromptSyntax) -> str:
    """Return the text that is tokenized. It equals `text` if and only if `syntax` has no effect on it."""
    return " ".join("".join(span.text for span in spans) for spans in parse_prompt(text, syntax))


def check_syntax(text: str, syntax: PromptSyntax, *, is_negative: bool = False) -> None:
    """Raise `PromptSyntaxError` for a weight beyond MAX_WEIGHT, or for a construct of A1111 that is unsupported."""
    if syntax == "a1111" and (construct := _find_unsupported_construct(_split_parts(text, syntax), is_negative)):
        raise PromptSyntaxError(f"uses A1111's {construct}, which is not supported")
    for spans in parse_prompt(text, syntax):
        for span in spans:
            if not abs(span.weight) <= MAX_WEIGHT:
                raise PromptSyntaxError(f"has a weight of {span.weight:.4g}, beyond the limit of ±{MAX_WEIGHT:g}")


def split_chunks(text: str, syntax: PromptSyntax, tokenize: Tokenize, chunk_size: int) -> list[list[Token]]:
    """Return at least one chunk, each of at most `chunk_size` tokens. Only a prompt with syntax is split at commas."""
    comma_id = tokenize(",")[0] if remove_syntax(text, syntax) != text else None
    chunks: list[list[Token]] = []
    for spans in parse_prompt(text, syntax):
        chunks.append([])
        for token in (Token(token_id, span.weight) for span in spans for token_id in tokenize(span.text)):
            if len(chunk := chunks[-1]) == chunk_size:
                end = chunk_size if token.id == comma_id else _find_chunk_end(chunk, comma_id)
                chunks[-1:] = chunk[:end], chunk[end:]
            chunks[-1].append(token)
    return chunks if chunks[-1] or len(chunks) == 1 else chunks[:-1]


def count_tokens(text: str, syntax: PromptSyntax, tokenize: Tokenize, chunk_size: int) -> int:
    """Return the number of tokens, including the padding of every chunk but the last."""
    *full_chunks, last_chunk = split_chunks(text, syntax, tokenize, chunk_size)
    padded_count = len(full_chunks) * chunk_size
    return padded_count + (len(last_chunk) or (chunk_size if full_chunks else 0))


def _split_parts(text: str, syntax: PromptSyntax) -> list[str]:
    """Return text at the even indices, and delimiters at the odd ones. A1111 drops a line's text from "#" on."""
    return _DELIMITERS[syntax].split(re.sub("#.*", "", text) if syntax == "a1111" else text)


def _match_brackets(parts: list[str]) -> Iterator[tuple[int, int]]:
    """Yield the indices of each opening bracket and of the bracket that closes it."""
    stacks: dict[str, list[int]] = {"(": [], "[": []}
    for index in range(1, len(parts), 2):
        if (part := parts[index]) in stacks:
            stacks[part].append(index)
        elif part[0] != "\\" and part[-1] in _OPENERS and (stack := stacks[_OPENERS[part[-1]]]):
            yield stack.pop(), index


def _get_multiplier(closer: str, syntax: PromptSyntax) -> float | None:
    """Return the multiplier of a pair of brackets that ends with `closer`, or None if the pair is text."""
    number = closer[1:-1].strip()
    if syntax == "weighted":
        return float(number) if "." in number and abs(float(number)) <= _MAX_WEIGHTED_MULTIPLIER else None
    return float(number) if number else _EMPHASIS if closer == ")" else 1 / _EMPHASIS


def _merge_spans(spans: list[Span]) -> list[Span]:
    runs = groupby(spans, key=lambda span: span.weight)
    return [Span("".join(span.text for span in run), weight) for weight, run in runs]


def _find_unsupported_construct(parts: list[str], is_negative: bool) -> str | None:
    bar_counts = list(accumulate(index % 2 == 0 and "|" in part for index, part in enumerate(parts)))
    for start, end in _match_brackets(parts):
        if parts[start] == "[" and _TRAILING_NUMBER.search(parts[end - 1]):
            return "prompt editing, [from:to:step]"
        if parts[start] == "[" and bar_counts[end] > bar_counts[start]:
            return "alternation, [a|b]"
    if is_negative:  # A1111 composes only the positive prompt.
        return None
    if any(re.search(r"\bAND\b", part) for part in parts):
        return "composition, a AND b"
    final_weight = _TRAILING_NUMBER.search(parts[-1])  # Without a decimal point it is likely a ratio, such as 16:9.
    return "weight of a whole prompt, text:1.2" if final_weight and "." in final_weight[1] else None


def _find_chunk_end(chunk: list[Token], comma_id: int | None) -> int:
    ends = range(len(chunk), max(0, len(chunk) - _COMMA_BACKTRACK), -1)
    return next((end for end in ends if chunk[end - 1].id == comma_id), len(chunk))
