"""Contexts with facts hidden in them, and the questions that a cache is asked about those."""

import random
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch

from attnhead_ext.capture import name_of_cache_argument

CODES, POLLS = 10, 5  # in each context
_VOTES = (5, 2, 1)  # for each of a poll's words
_WORDS = """apple river tiger candle garden planet window forest silver dragon castle violin
    pepper island rocket mirror bridge monkey pencil desert
    rabbit camera ticket winter doctor""".split()  # noqa: SIM905
_TOPICS = ("Team", "Town", "Ship", "Club", "Band")


class Question(NamedTuple):
    asked: list[int]
    answer: list[int]
    rivals: list[int]  # if there are any, the answer's first token need only beat these


class Quiz(NamedTuple):
    ids: list[int]
    codes: list[Question]  # " The secret code for apple is 12345. " stands once in the text
    polls: list[Question]  # " (Team: apple)" stands more often than its rivals, all over the text


def quizzes(text: str, tokenizer: Any, count: int, tokens: int, seed: int) -> Iterator[Quiz]:
    def encode(words: str) -> list[int]:
        return list(tokenizer(words, add_special_tokens=False, verbose=False).input_ids)

    ids, choice = encode(text), random.Random(seed)
    if len(ids) < tokens:
        raise SystemExit(f"the text has {len(ids):,} tokens, and needs {tokens:,}")
    for index in range(count):
        notes, codes, polls = [], [], []
        words = iter(choice.sample(_WORDS, CODES + POLLS * len(_VOTES)))
        for word in islice(words, CODES):
            code = choice.randrange(10_000, 100_000)
            notes.append(encode(f" The secret code for {word} is {code}. "))
            codes.append(
                Question(encode(f"\nThe secret code for {word} is"), encode(f" {code}"), [])
            )
        for topic in _TOPICS:
            own = [next(words) for _ in _VOTES]
            for word, votes in zip(own, _VOTES, strict=True):
                notes += [encode(f" ({topic}: {word})")] * votes
            winner, *rivals = (encode(f" {word}")[0] for word in own)
            polls.append(Question(encode(f" ({topic}:"), [winner], rivals))
        first = index * (len(ids) - tokens) // count  # in a short text, contexts overlap
        filler = ids[first : first + tokens - sum(map(len, notes))]
        choice.shuffle(notes)
        for at, note in reversed([*enumerate(notes, 1)]):  # and none in the last tenth
            place = int(0.9 * (tokens - sum(map(len, notes))) * at / len(notes))
            filler[place:place] = note
        yield Quiz(filler, codes, polls)


def are_right(model: Any, cache: Any, questions: list[Question]) -> list[bool]:
    """Whether greedy decoding would give each whole answer. Each question is a row of its own."""
    rows = [torch.tensor((x.asked + x.answer)[:-1], device=model.device) for x in questions]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)  # which no real token sees
    logits = model(ids, **{name_of_cache_argument(model): cache.copy()}).logits
    found = []
    for (asked, answer, rivals), own in zip(questions, logits.float().cpu(), strict=True):
        own = own[len(asked) - 1 :][: len(answer)]
        if rivals:
            found.append(bool(own[0, answer[0]] > own[0, rivals].max()))
        else:
            found.append(own.argmax(1).tolist() == answer)
    return found
