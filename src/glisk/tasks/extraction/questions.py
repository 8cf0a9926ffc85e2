"""Puts a field into plain English questions."""

import re
from typing import NamedTuple

from glisk.models.prompts import FieldPrompts
from glisk.tasks.extraction.fields import Field, Kind

VERBS = {*"is are was were does do did can".split()}
HAVING = {*"has have contains shows any".split()}
SEEN = {*"visible present shown detected".split()}
ARTICLES = {*"a an the it this there".split()}
WHOLES = {*"image picture photo scan page document file frame scene".split()}
STATES = {
    *"open shut on off empty full in out up down lit paid broken dark clean dirty wet dry".split()
}
STATE_ENDING = re.compile(r"\w{3}(?:ed|able|ible|less|ful|ous|rry|doors)$")
PLURALS = {*"people men women children sheep fish".split()}
PLURAL_ENDING = re.compile(r"[^siu]s$")
COUNT_NAME = re.compile(r"(?:(?:number|count|num|n)(?: of)? (.+))|(?:(.+) count)")


class Question(NamedTuple):
    text: str
    opening: str = ""  # With which the answer is made to begin.


def counted(field: Field) -> str | None:
    """Returns what a field counts, or None if its value is rather printed somewhere."""
    if field.kind not in (Kind.INTEGER, Kind.NUMBER):
        return None
    name = " ".join(field.words)
    if named := COUNT_NAME.fullmatch(name):
        return named[1] or (named[2] if _is_plural(field.words[-2]) else f"{named[2]}s")
    is_plural = any(map(_is_plural, field.words))
    return name if is_plural and field.kind is Kind.INTEGER else None


def _is_plural(word: str) -> bool:
    return word in PLURALS or bool(PLURAL_ENDING.search(word))


def for_value(field: Field, prompts: FieldPrompts) -> list[Question]:
    """Returns the questions whose answers vote on a text, a date or a number."""
    if field.description.endswith("?"):
        return _as_given(field.description, prompts.given)
    if things := counted(field):
        return [Question(each.format(name=_described(things, field))) for each in prompts.how_many]
    name = " ".join(field.words)
    return [
        Question(text.format(name=_described(name, field)), opening.format(name=name))
        for text, opening in prompts.value
    ]


def for_presence(field: Field, prompts: FieldPrompts) -> list[Question]:
    """Returns questions of which any yes says that there is a value, if that can be in doubt."""
    if field.description.endswith("?") or counted(field):
        return []
    name = " ".join(field.words)
    return [Question(_with_articles(each.format(name=name))) for each in prompts.presence]


def for_choice(field: Field, prompts: FieldPrompts) -> Question:
    question = field.description
    if not question.endswith("?"):
        question = f"What is the {_described(' '.join(field.words), field)}?"
    return Question(prompts.choice.format(question=question, choices=", ".join(field.choices)))


def for_boolean(field: Field, prompts: FieldPrompts) -> list[Question]:
    """Returns questions whose odds of yes are averaged."""
    if field.description.endswith("?"):
        return _as_given(field.description, prompts.yes_or_no)
    if field.description:
        statement = field.description.rstrip(".")
        return _as_given(f"Is this true of the image: {statement}?", prompts.yes_or_no)
    if thing := _thing(field.words):
        return _for_thing(thing, prompts)
    return _as_given(_about_state(field.words), prompts.yes_or_no)


def for_subject(field: Field, prompts: FieldPrompts) -> list[Question]:
    """Returns questions whose odds of yes say whether a field's subject is to be seen."""
    if not (name := subject(field)):
        return []
    if counted(field):
        return [Question(each.format(name=name)) for each in prompts.any_things]
    return _for_thing(name, prompts)


def _for_thing(thing: str, prompts: FieldPrompts) -> list[Question]:
    return [Question(_with_articles(each.format(name=thing))) for each in prompts.thing]


def subject(field: Field) -> str | None:
    """Returns what a count, or a boolean like gate_open, takes for granted to be there."""
    if field.description:
        return None
    if field.kind is not Kind.BOOLEAN or _thing(field.words):
        return counted(field)
    words = [word for word in field.words[:-1] if word not in VERBS | ARTICLES | WHOLES]
    return " ".join(words) if words and _is_state(field.words[-1]) else None


def _is_state(word: str) -> bool:
    return word in STATES or bool(STATE_ENDING.search(word))


def _thing(words: list[str]) -> str | None:
    """Returns what a name like has_dog or dog_visible looks for, or None if it names a state."""
    if len(words) > 1 and (words[0] in HAVING or words[-1] in SEEN):
        start = next(
            at for at, word in enumerate([*words, ""]) if word not in HAVING | VERBS | ARTICLES
        )
        return " ".join(words[start : -1 if words[-1] in SEEN else None]) or None
    return None if words[0] in VERBS or _is_state(words[-1]) else " ".join(words)


def _about_state(words: list[str]) -> str:
    """Turns gate_open into "Is the gate open?", and is_blurry into "Is it blurry?"."""
    verb, *rest = words if words[0] in VERBS and len(words) > 1 else ["is", *words]
    if rest[0] not in ARTICLES - {"a", "an"}:
        rest.insert(0, "it" if len(rest) == 1 or rest[0] in ARTICLES else "the")
    return " ".join([verb.capitalize(), *rest]) + "?"


def _described(name: str, field: Field) -> str:
    return f"{name} ({field.description})" if field.description else name


def _as_given(question: str, templates: tuple[str, ...]) -> list[Question]:
    return [Question(each.format(question=question)) for each in templates]


def _with_articles(text: str) -> str:
    return re.sub(r"\ba (?=[aeio]|u[^aeiou][^aeiou])", "an ", text, count=1)
