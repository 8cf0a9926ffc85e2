"""Qwen3 and Qwen3-VL, with the prompts on which their embedders and rerankers were trained."""

from dataclasses import replace

from glisk.models.families.llama import llama
from glisk.models.families.qwen import qwen_vl
from glisk.models.prompts import RetrievalPrompts

RERANK_SYSTEM = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {instruction}"
)
ANSWER = "<|im_end|>\n<|im_start|>assistant\n"
EMPTY_REASONING = "<think>\n\n</think>\n\n"

TEXT_PROMPTS = RetrievalPrompts(
    pair=RERANK_SYSTEM + "\n<Query>: {query}\n<Document>: {document}" + ANSWER + EMPTY_REASONING,
    pair_instruction="Given a web search query, retrieve relevant passages that answer the query",
)
VL_PROMPTS = RetrievalPrompts(
    pair=RERANK_SYSTEM + "<Query>:{query}\n<Document>:{document}" + ANSWER,
    pair_instruction="Given a search query, retrieve relevant candidates that answer the query.",
    instruction="Represent the user's input.",
    mm_processor_kwargs={"min_pixels": 4 * 32**2, "max_pixels": 1800 * 32**2},
)

TEXT_FAMILY = replace(llama.FAMILY, retrieval=TEXT_PROMPTS)
FAMILY = replace(qwen_vl.FAMILY, retrieval=VL_PROMPTS)
