"""Qwen3: Llama's decoder, and the prompts on which its rerankers were trained."""

from dataclasses import replace

from glisk.models.families.llama import llama
from glisk.models.prompts import RetrievalPrompts

RERANK_SYSTEM = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {instruction}"
)
ANSWER = "<|im_end|>\n<|im_start|>assistant\n"
EMPTY_REASONING = "<think>\n\n</think>\n\n"

RETRIEVAL = RetrievalPrompts(
    pair=RERANK_SYSTEM + "\n<Query>: {query}\n<Document>: {document}" + ANSWER + EMPTY_REASONING,
    pair_instruction="Given a web search query, retrieve relevant passages that answer the query",
)

FAMILY = replace(llama.FAMILY, retrieval=RETRIEVAL)
