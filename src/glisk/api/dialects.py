"""The APIs that are served."""

from glisk.api.anthropic.dialect import ANTHROPIC
from glisk.api.docling.dialect import DOCLING
from glisk.api.ollama.dialect import OLLAMA
from glisk.api.openai.dialect import OPENAI
from glisk.api.page.dialect import PAGE
from glisk.api.realtime.utterance import REALTIME
from glisk.api.responses.dialect import RESPONSES

# The first also shapes the errors that belong to no dialect.
DIALECTS = (OPENAI, RESPONSES, ANTHROPIC, OLLAMA, DOCLING, PAGE, REALTIME)
