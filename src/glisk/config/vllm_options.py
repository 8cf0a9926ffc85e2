"""The options of vLLM's engine that Glisk does not have, as flags or as arguments of `LLM`."""

import logging
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from glisk.errors import InputError

log = logging.getLogger(__name__)

# These cannot change an answer.
IGNORED_SWITCHES = """
    async_scheduling disable_cascade_attn disable_chunked_mm_input disable_custom_all_reduce
    disable_fastapi_docs disable_frontend_multiprocessing disable_hybrid_kv_cache_manager
    disable_log_requests disable_log_stats disable_mm_preprocessor_cache disable_uvicorn_access_log
    enable_auto_tool_choice enable_chunked_prefill enable_force_include_usage
    enable_log_outputs enable_log_requests enable_prompt_tokens_details enable_request_id_headers
    enable_server_load_tracking enable_sleep_mode kv_sharing_fast_prefill skip_mm_profiling
    trust_remote_code enable_tower_connector_lora fully_sharded_loras
""".split()
IGNORED_VALUES = """
    api_server_count attention_backend attention_config block_size chat_template_content_format
    compilation_config cuda_graph_sizes cudagraph_capture_sizes distributed_executor_backend
    gdn_prefill_backend guided_decoding_backend long_prefill_token_threshold mamba_block_size
    mamba_cache_mode max_cudagraph_capture_size max_log_len max_logprobs max_num_partial_prefills
    max_seq_len_to_capture mm_encoder_attn_backend mm_encoder_tp_mode mm_processor_cache_gb
    mm_processor_cache_type mm_shm_cache_max_object_size_mb moe_backend optimization_level
    performance_mode prefix_caching_hash_algo safetensors_load_strategy scheduling_policy
    stream_interval swap_space uvicorn_log_level lora_dtype max_cpu_loras max_lora_rank max_loras
""".split()


class Refusal(NamedTuple):
    """What to do in place of an option that Glisk does not support."""

    advice: str
    ignored_at: Collection[
        str
    ] = ()  # The values at which it is ignored, since they change nothing.


ONE_TOKENIZER = Refusal("the model's own tokenizer is used", ["auto", "hf"])
OWN_WEIGHTS = Refusal(
    "safetensors and GGUF files are detected", ["auto", "hf", "safetensors", "gguf"]
)
UNSUPPORTED = {
    "data_parallel_size": Refusal("--replicas N runs N copies", ["1"]),
    "quantization": Refusal(
        "quantised files are detected, and --dtype int4 or int8 rounds others on a CPU",
        "awq awq_marlin gptq gptq_marlin compressed-tensors moe_wna16 gguf".split(),
    ),
    "kv_cache_dtype": Refusal("the cache has 16 bits, or 32 under --dtype float32", ["auto"]),
    "kv_offloading_backend": Refusal("use --kv-offloading-size or --cache-dir", ["native"]),
    "kv_transfer_config": Refusal("use --kv-offloading-size or --cache-dir"),
    "cpu_offload_gb": Refusal("use --device cpu, or a quantised file", ["0"]),
    "num_gpu_blocks_override": Refusal("use --kv-cache-memory-bytes"),
    "download_dir": Refusal("set HF_HOME"),
    "hf_token": Refusal("set HF_TOKEN"),
    "rope_scaling": Refusal("""use --hf-overrides '{"rope_scaling": ...}'"""),
    "rope_theta": Refusal("""use --hf-overrides '{"rope_theta": ...}'"""),
    "tokenizer": ONE_TOKENIZER,
    "tokenizer_mode": ONE_TOKENIZER,
    "load_format": OWN_WEIGHTS,
    "config_format": OWN_WEIGHTS,
    "structured_outputs_config": Refusal("llguidance is always used; see --reasoning-parser"),
    "logits_processors": Refusal("use the fields repetition_detection, bad_words or logit_bias"),
    "middleware": Refusal("use a reverse proxy"),
    "task": Refusal("use --runner pooling", ["auto", "generate", "transcription"]),
    "convert": Refusal("use --runner pooling", ["auto", "none", "embed"]),
    "default_mm_loras": Refusal("name the adapter in each request"),
}
NAMES = {*IGNORED_SWITCHES, *IGNORED_VALUES, *UNSUPPORTED}


def check_vllm_options(options: Mapping[str, Any]) -> None:
    """Logs the options that are ignored, and raises for one that is `UNSUPPORTED`."""
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if name in UNSUPPORTED and str(value) not in UNSUPPORTED[name].ignored_at:
            raise InputError(f"{_flag(name)} {value} is not supported: {UNSUPPORTED[name].advice}")
    if given:
        log.info("These have no effect in Glisk: %s", " ".join(map(_flag, given)))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
