"""What each drafter guesses, and how many guesses a step is given. No model runs."""

import random

import pytest

from glisk.backends.defaults import CPU_DEFAULTS
from glisk.engine.drafts.drafter import DraftCost
from glisk.engine.drafts.lookup import NgramDrafter, PredictionDrafter

STEP = CPU_DEFAULTS.step_cost
ALONE = DraftCost(1 + STEP.fixed, STEP.drafts)


def fed(drafter, prompt, answer):
    drafter.begin(prompt)
    for token in answer:
        drafter.accept(token)
    return drafter


def replay(drafter, answer, prompt=()):
    """Returns the cost of generating the answer with this drafter, as a share of that without."""
    fed(drafter, prompt, answer[:1])
    at, cost = 1, ALONE.plain
    while at < len(answer):
        draft = drafter.propose(17)
        guesses = list(draft.tokens[: ALONE.best_payoff(draft.probabilities).tokens])
        cost += ALONE.plain + (ALONE.surcharge + len(guesses) if guesses else 0)
        for guess, token in zip([*guesses, None], answer[at:], strict=False):
            drafter.accept(token)
            at += 1
            if guess != token:
                break
    return cost / (ALONE.plain * len(answer))


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [
        ([1, 2, 3, 4, 5, 6], [9, 1, 2], [3, 4, 5]),
        ([1, 2, 3, 7, 1, 2, 4, 8], [1, 2], [4, 8, 1]),  # The latest match.
        ([5, 1, 2, 3, 7, 1, 2, 4], [9, 5, 1, 2], [3, 7, 1]),  # The longest.
        ([1, 2, 3], [9, 2], []),  # One token is too short.
        ([], [7, 8, 9, 7, 8], [9, 7, 8]),
        ([0xD800, 0xDC00, 262_143], [0xD800, 0xDC00], [262_143, 0xD800, 0xDC00]),
        ([], [4], []),
        ([], [4, 4, 4], [4, 4, 4]),
    ],
)
def test_ngrams(prompt, answer, expected):
    assert list(fed(NgramDrafter(2, 4), prompt, answer).propose(3).tokens) == expected


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ([], [1, 2]),
        ([1, 2, 3], [4, 0]),
        ([1, 2, 3, 99], []),
        ([1, 2, 3, 99, 0], [5, 6]),  # After a substitution.
        ([1, 2, 3, 99, 98, 4], [0, 5]),  # After an insertion.
        ([1, 2, 3, 6], [7, 0]),  # After a deletion.
        ([1, 2, 3, 4, 0, 5, 6, 99, 0], [8, 9]),  # The next 0, not the first.
        ([5, 6, 7, 0, 8, 1, 2], [3, 4]),  # Parts in another order.
        ([1, 2, 3, 4, 0, 5, 6, 7, 0, 8, 9], []),
    ],
)
def test_a_prediction_is_found_again(answer, expected):
    drafter = fed(PredictionDrafter([1, 2, 3, 4, 0, 5, 6, 7, 0, 8, 9]), [], answer)
    assert list(drafter.propose(2).tokens) == expected


def test_a_predictions_tokens_are_counted_once():
    drafter = fed(PredictionDrafter([1, 2, 3, 4, 5]), [], [1, 2, 3, 9, 1, 2, 3])
    assert (drafter.accepted_tokens, drafter.rejected_tokens) == (3, 2)


def test_likelier_guesses_and_emptier_batches_get_longer_drafts():
    counts = [
        ALONE.best_payoff([probability] * 64).tokens for probability in (0.1, 0.5, 0.8, 0.95, 1)
    ]
    assert counts == sorted(set(counts)) and (counts[0], counts[-1]) == (0, 64)
    crowded = DraftCost(1 + STEP.fixed / 16, STEP.drafts / 16)
    assert crowded.best_payoff([0.5] * 64).tokens == 0
    assert 0 < crowded.best_payoff([0.95] * 64).tokens < counts[3]


@pytest.mark.parametrize("vocabulary", [6, 30, 1000])
def test_useless_drafts_cost_almost_nothing(vocabulary):
    rng = random.Random(vocabulary)
    prompt, prediction, answer = (rng.choices(range(vocabulary), k=500) for _ in range(3))
    assert replay(NgramDrafter(2, 6), answer, prompt) < 1.03
    assert replay(PredictionDrafter(prediction), answer) < 1.03


def test_a_prediction_with_a_few_errors_saves_most_of_the_cost():
    answer = random.Random(0).choices(range(300), k=900)
    prediction = [999 if index % 36 == 35 else token for index, token in enumerate(answer)]
    assert replay(PredictionDrafter(prediction), answer) < 1 / 3
