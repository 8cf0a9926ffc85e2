"""How pages are to be read, and the loading of the model that reads them."""

from dataclasses import replace
from importlib.util import find_spec

from glisk.config.defaults import PAGE_TOKENS, TextLayerUse
from glisk.config.options import PositiveInt, frozen_options
from glisk.config.settings import Settings
from glisk.errors import GliskError, ModelError
from glisk.loading.distributed.launch import Launcher
from glisk.runtime.runtime import Runtime
from glisk.utils.extras import install_command

ENCODER_CACHE_BYTES = 32 << 20  # Each page is seen once, but blank tiles and retried pages recur.
MAX_PAGES_IN_FLIGHT = 8


@frozen_options
class ReadingOptions:
    text_layer: TextLayerUse = "auto"
    max_tokens: PositiveInt = PAGE_TOKENS
    reread: bool = False


def require_extra() -> None:
    if not all(map(find_spec, ("docling_core", "liteparse", "rapidfuzz"))):
        raise GliskError(f"converting documents needs an extra: {install_command('documents')}")


def load_model(settings: Settings, launcher: Launcher | None = None) -> Runtime:
    settings = settings.for_single_pass(ENCODER_CACHE_BYTES)
    settings = replace(settings, max_num_seqs=settings.max_num_seqs or MAX_PAGES_IN_FLIGHT)
    try:
        runtime = Runtime(settings, launcher=launcher)
    except ModelError as error:
        raise ModelError(f"{error} (--text-layer only needs no model)") from error
    if "image" not in runtime.input_processor.processor.placeholders:
        runtime.close()
        raise ModelError(f"{settings.model} takes no images, so it cannot read pages")
    return runtime
