"""A small English grammar that stands in for BabyLM and BLiMP where neither can be reached.

Each paradigm is a template with one choice in it, written ``[right|wrong]``. The corpus takes the
right side, and a minimal pair takes both. A scoring model may therefore have met a pair's good
sentence in training: scores on these pairs check the machinery and say nothing about English.
"""

import random
import re

_NOUNS = [
    ("dog", "dogs"),
    ("cat", "cats"),
    ("bird", "birds"),
    ("horse", "horses"),
    ("farmer", "farmers"),
    ("teacher", "teachers"),
    ("doctor", "doctors"),
    ("child", "children"),
    ("mouse", "mice"),
    ("goose", "geese"),
]
_WOMEN = [("girl", "girls"), ("woman", "women"), ("queen", "queens"), ("aunt", "aunts")]
_MEN = [("boy", "boys"), ("man", "men"), ("king", "kings"), ("uncle", "uncles")]
_INTRANSITIVE = ["sleep", "laugh", "wait", "jump", "walk", "shout", "yawn", "listen"]
_TRANSITIVE = ["help", "follow", "call", "visit", "paint", "greet", "lift", "warn"]
_IRREGULAR = [("saw", "seen"), ("took", "taken"), ("drew", "drawn"), ("chose", "chosen")]
_ADJECTIVES = ["old", "young", "small", "tall", "happy", "quiet", "brave", "tired"]
_PLACES = ["in the garden", "by the river", "at home", "on the hill", "at night", "after lunch"]

# Name: (BLiMP's term for the phenomenon, template). A {field} is filled by _fields.
_PARADIGMS = {
    "subject_verb": (
        "subject_verb_agreement",
        "The {adjective} {subject} [{waits}|{wait}] {place}.",
    ),
    "subject_verb_across_noun": (
        "subject_verb_agreement",
        "The {subject} near the {object} [{waits}|{wait}] {place}.",
    ),
    "determiner_noun": (
        "determiner_noun_agreement",
        "The {subject} {helps} [{this}|{these}] {object} {place}.",
    ),
    "determiner_adjective_noun": (
        "determiner_noun_agreement",
        "The {subject} {helps} [{this}|{these}] {adjective} {object}.",
    ),
    "reflexive": (
        "anaphor_agreement",
        "The {adjective} {person} {help}ed [{herself}|{himself}] {place}.",
    ),
    "transitive": (
        "argument_structure",
        "The {subject} [{help}ed|{sleep}ed] the {adjective} {object}.",
    ),
    "past_participle": (
        "irregular_forms",
        "The {subject} {has} [{seen}|{saw}] the {object} {place}.",
    ),
    "negative_polarity": (
        "npi_licensing",
        "[No|The] {subject} {has} ever {help}ed the {object}.",
    ),
}
_CHOICE = re.compile(r"\[(.*?)\|(.*?)\]")


def sentences(count: int, seed: int) -> list[str]:
    """Return `count` grammatical sentences, drawn with replacement."""
    rng = random.Random(f"sentences {seed}")
    templates = [template for _, template in _PARADIGMS.values()]
    return [_pair(rng.choice(templates), rng)[0] for _ in range(count)]


def minimal_pairs(per_paradigm: int, seed: int) -> list[dict[str, str]]:
    """Return rows with BLiMP's columns, whose two sentences differ in one word."""
    rows = []
    for name, (term, template) in _PARADIGMS.items():
        rng = random.Random(f"{name} {seed}")
        for _ in range(per_paradigm):
            good, bad = _pair(template, rng)
            rows.append(
                {"sentence_good": good, "sentence_bad": bad, "UID": name, "linguistics_term": term}
            )
    return rows


def _pair(template: str, rng: random.Random) -> tuple[str, str]:
    text = template.format(**_fields(rng))
    return _CHOICE.sub(r"\1", text), _CHOICE.sub(r"\2", text)


def _fields(rng: random.Random) -> dict[str, str]:
    """Draw one sentence's words. Fields are named after their forms for a singular 'girl'.

    Either number is equally likely, so that word frequency alone cannot judge agreement.
    """
    plural_subject, plural_object = rng.random() < 0.5, rng.random() < 0.5
    subject, object_ = rng.sample(_NOUNS + _WOMEN + _MEN, 2)
    intransitive, transitive = rng.choice(_INTRANSITIVE), rng.choice(_TRANSITIVE)
    past, participle = rng.choice(_IRREGULAR)
    determiners = rng.choice([("this", "these"), ("that", "those")])
    people, own, other = rng.choice([(_WOMEN, "herself", "himself"), (_MEN, "himself", "herself")])
    return {
        "subject": subject[plural_subject],
        "object": object_[plural_object],
        "person": rng.choice(people)[plural_subject],
        "adjective": rng.choice(_ADJECTIVES),
        "place": rng.choice(_PLACES),
        "sleep": intransitive,
        "help": transitive,
        "waits": intransitive if plural_subject else intransitive + "s",
        "wait": intransitive + "s" if plural_subject else intransitive,
        "helps": transitive if plural_subject else transitive + "s",
        "has": "have" if plural_subject else "has",
        "saw": past,
        "seen": participle,
        "this": determiners[plural_object],
        "these": determiners[not plural_object],
        "herself": "themselves" if plural_subject else own,
        "himself": own if plural_subject else rng.choice([other, "themselves"]),
    }
