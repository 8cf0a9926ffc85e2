"""Chooses the drafters of one answer that need no model."""

from collections.abc import Sequence

from glisk.config.settings import Settings
from glisk.engine.drafts.drafter import Draft, Drafter
from glisk.engine.drafts.lookup import NgramDrafter, PredictionDrafter
from glisk.outputs.generation import Generation

FORCED_PROBABILITY = 0.99


class GrammarDrafter:
    """A `Drafter` of the tokens that an answer's grammar leaves no choice about."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation

    def begin(self, prompt: Sequence[int]) -> None:
        pass

    def accept(self, token: int) -> None:
        pass

    def propose(self, max_draft_tokens: int) -> Draft:
        tokens = self._generation.forced_tokens()[:max_draft_tokens]
        return Draft(tokens, [FORCED_PROBABILITY] * len(tokens))


def drafters_for(
    settings: Settings, generation: Generation, prediction: Sequence[int]
) -> list[Drafter]:
    if not settings.speculation:
        return []
    config = settings.speculative
    drafters: list[Drafter] = [NgramDrafter(config.prompt_lookup_min, config.prompt_lookup_max)]
    if prediction:
        drafters.append(PredictionDrafter(prediction))
    if generation.is_constrained:
        drafters.append(GrammarDrafter(generation))
    return drafters
