"""What loading needs of the other ranks, and which models can have any."""

from glisk.backends.ops import Backend
from glisk.backends.selector import resolve_device
from glisk.config.settings import Settings
from glisk.errors import InputError, ModelError
from glisk.models.config import DecoderConfig
from glisk.models.runner import LocalModelRunner
from glisk.models.shard import UNSHARDED, Shard


class Peers:
    """The other ranks, as loading meets them. This base has none: its process holds everything."""

    def join(self, settings: Settings, ops: Backend) -> Shard:
        """Returns this rank's share, once it can reach the others."""
        return UNSHARDED

    def all_min(self, value: int) -> int:
        """Waits for every rank's value, and returns the smallest."""
        return value

    def runner(self, runner: LocalModelRunner) -> LocalModelRunner:
        """Returns what this rank runs its loaded share with."""
        return runner


NO_PEERS = Peers()


def require_divisible_settings(settings: Settings) -> None:
    if settings.ranks == 1:
        return
    name = "tensor_parallel_size" if settings.tensor_parallel_size > 1 else "pipeline_parallel_size"
    given = f"{name} {getattr(settings, name)}"
    if resolve_device(settings.device, settings.dtype) == "cpu":
        raise InputError(
            f"{given} needs GPUs; on a CPU one model uses all the cores, and --replicas N runs N "
            "copies"
        )
    if settings.speculative.method == "mtp":
        raise InputError(f"speculation by method mtp does not work with {given}; use a draft model")
    if settings.enable_lora and settings.pipeline_parallel_size > 1:
        raise InputError("adapters work with tensor_parallel_size, but not pipeline_parallel_size")


def require_divisible_model(settings: Settings, config: DecoderConfig) -> None:
    if settings.ranks > 1 and (config.only_transcribes or config.is_encoder_only):
        raise ModelError(f"{settings.model} runs on one device; --replicas N runs N copies")
    shares_caches = not all(spec.owns_cache for spec in config.layers)
    if settings.pipeline_parallel_size > 1 and (shares_caches or config.load_layer_inputs):
        raise ModelError(
            f"the layers of {settings.model} share caches or embeddings, so they cannot be put in "
            "stages; use tensor_parallel_size"
        )
