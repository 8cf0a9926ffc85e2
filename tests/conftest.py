import functools
import gc
import os
import time

import pytest
from support.engines import assert_holds_nothing, runtime_of

from glisk import LLM


def pytest_addoption(parser):
    parser.addoption(
        "--full-size",
        action="store_true",
        help="compare real weights with transformers at the default tiling (five more minutes)",
    )
    parser.addoption(
        "--gpu", action="store_true", help="run the torch back end's tests on CUDA, not on the CPU"
    )


def pytest_configure(config):
    if not config.getoption("--gpu"):  # Both are read when torch and Triton are imported.
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


def pytest_collection_modifyitems(items):
    """The longest go first, so that no worker is left with one at the end."""
    long = "test_cluster", "test_real_weights", "test_triton", "test_other_processors"
    items.sort(key=lambda item: item.path.stem not in long)


def pytest_itemcollected(item):
    """`-k on_the_gpu` selects the tests that --gpu moves there."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if "torch_device" in item.fixturenames and parameters.get("device") != "cpu":
        item.extra_keyword_matches.add("on_the_gpu")


def pytest_collection_finish():
    """Keeps the collector from walking torch and transformers again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture
def torch_device(request):
    return "cuda" if request.config.getoption("--gpu") else "torch-cpu"


@pytest.fixture(params=["cpu", "torch"])
def device(request, torch_device):
    """Each back end in turn."""
    return "cpu" if request.param == "cpu" else torch_device


@pytest.fixture(scope="session", autouse=True)
def _private_packed_folder(tmp_path_factory):
    os.environ["GLISK_PACKED_DIR"] = str(tmp_path_factory.mktemp("packed"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family) is the folder of a random checkpoint."""

    @functools.cache
    def make(family, **options):
        from support.checkpoints import composed, families, tiny

        folder = tmp_path_factory.mktemp(family)
        if family in composed.COMPOSED:
            composed.write(family, folder, **options)
        else:
            tiny.write(families.FAMILIES[family](), folder, **options)
        return folder

    return make


@pytest.fixture
def script(monkeypatch):
    from support.script import Script

    return Script(monkeypatch)


@pytest.fixture
def runtime(load):
    """runtime(family or model, **options) is the `Runtime` of what `load` gives."""
    return lambda model, **options: runtime_of(load(model, **options))


@pytest.fixture
def load(tiny):
    """load(family or model, **options) is an LLM. Afterwards it must hold no block and no pin."""
    from support.checkpoints.composed import COMPOSED
    from support.checkpoints.families import FAMILIES

    loaded = []

    def make(model, **options):
        options.setdefault("device", "cpu")
        if options["device"] == "cuda":  # Or the first engine would take all of the GPU.
            options.setdefault("kv_cache_memory_bytes", 64 << 20)
        if options["device"] == "torch-cpu":  # Its threads only wait for each other at this size.
            options.setdefault("threads", 1)
        llm = LLM(tiny(model) if model in FAMILIES | COMPOSED else model, **options)
        loaded.append((llm, runtime_of(llm).engine))
        return llm

    yield make
    for llm, engine in loaded:
        deadline = time.monotonic() + 10
        while engine.sequences and time.monotonic() < deadline:
            time.sleep(0.01)
        left = engine.sequences  # Closing would remove them.
        llm.close()
        assert not left
        assert_holds_nothing(engine)
