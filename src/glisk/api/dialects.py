"""The APIs that are served."""

from glisk.api.openai.dialect import OPENAI

DIALECTS = (OPENAI,)  # The first also shapes the errors that belong to none.
