"""What a transcriber asks of the speech models, in this process or on replicas."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from glisk.config.defaults import AUTO_SPEECH
from glisk.config.settings import Settings
from glisk.errors import InputError
from glisk.inputs.lazy_data import DataBudget
from glisk.loading.distributed.launch import Launcher
from glisk.loading.tasks import Task, require_task
from glisk.media.audio import Samples
from glisk.runtime.runtime import Runtime
from glisk.tasks.replicas import Cluster
from glisk.tasks.speech.coverage import Heard, hear
from glisk.tasks.speech.languages import NAMES
from glisk.tasks.speech.models import SpeechModels, default_model
from glisk.tasks.speech.recogniser import SpeechOptions
from glisk.tasks.speech.segments import Gap
from glisk.tasks.speech.windows import AudioWindow
from glisk.utils.interrupts import Interrupt, never_interrupt, result_or_cancel

Result = TypeVar("Result")

MAX_SENT_WINDOWS = 128  # Each holds a thread and its samples in the command.


class Windowing(NamedTuple):
    """How a model needs a recording cut, in samples."""

    max_samples: int
    max_pause: int


class LanguageQuestion(NamedTuple):
    samples: Samples
    closely: bool
    options: SpeechOptions


class WindowQuestion(NamedTuple):
    window: AudioWindow
    options: SpeechOptions


class Listener(Protocol):
    settings: Settings
    budget: DataBudget  # That decoded sound counts against.
    capacity: int  # Windows at once, of all recordings together.

    @property
    def window_samples(self) -> int:
        """The longest window of its own model."""

    def close(self) -> None: ...

    def prepare(self, options: SpeechOptions) -> None:
        """Loads any further model that the first speech would have to wait for."""

    def windowing(self, options: SpeechOptions, interrupt: Interrupt) -> Windowing:
        """Raises if the model cannot do this, whatever the recording."""

    def language_odds(self, asked: LanguageQuestion, interrupt: Interrupt) -> dict[str, float]: ...

    def hear(self, asked: WindowQuestion, interrupt: Interrupt) -> Heard: ...


class LocalListener:
    """The `Listener` of a runtime, which it closes. It is also what each replica holds."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._speech_models = SpeechModels(runtime) if Task.TRANSCRIBE in runtime.tasks else None
        self.settings = runtime.settings
        self.budget = runtime.input_processor.items.budget
        self.capacity = self._models.own.max_concurrent_windows if self._speech_models else 1

    @classmethod
    def load(
        cls, options: SpeechOptions, settings: Settings, launcher: Launcher | None = None
    ) -> Self:
        """Loads a model, whose name may be "auto", and checks that it can do this."""
        if settings.model == AUTO_SPEECH:
            settings = replace(settings, model=default_model(options))
        listener = cls(Runtime(settings, launcher=launcher))
        try:
            listener.windowing(options, never_interrupt)
        except BaseException:
            listener.close()
            raise
        return listener

    def close(self) -> None:
        self._runtime.close()
        if self._speech_models:
            self._speech_models.close()

    @property
    def _models(self) -> SpeechModels:
        require_task(self._runtime.tasks, Task.TRANSCRIBE)
        assert self._speech_models
        return self._speech_models

    @property
    def window_samples(self) -> int:
        return self._models.own.window_samples

    def prepare(self, options: SpeechOptions) -> None:
        self._models.prepare(options)

    def windowing(self, options: SpeechOptions, interrupt: Interrupt) -> Windowing:
        self._runtime.require_own_process()
        recogniser = self._models.recogniser(options)
        recogniser.check(options)
        return Windowing(recogniser.window_samples, recogniser.max_pause)

    def language_odds(self, asked: LanguageQuestion, interrupt: Interrupt) -> dict[str, float]:
        return self._models.language_odds(*asked, interrupt)

    def hear(self, asked: WindowQuestion, interrupt: Interrupt) -> Heard:
        window, options = asked
        interrupt()
        try:
            self.windowing(
                replace(options, language=options.language or window.language), interrupt
            )
        except InputError:  # Only the window's language has not been checked before.
            reason = f"{NAMES[str(window.language)]}, which this model does not know"
            gap = Gap(window.time(0), window.time(window.seconds), reason)
            return Heard([], [gap] if window.voice else [])
        return hear(window, partial(self._models.recognise, options=options, interrupt=interrupt))


class ReplicatedListener:
    """The `Listener` that spreads windows over replicas, for one set of options."""

    def __init__(self, options: SpeechOptions, settings: Settings, cluster: Cluster) -> None:
        self.settings = settings
        self.budget = DataBudget(settings.limits.pixel_bytes)
        with contextlib.ExitStack() as stack:
            replicas = cluster.start(settings, partial(LocalListener.load, options))
            self._replicas = stack.enter_context(replicas)
            self._windowing = self._ask(LocalListener.windowing, options, never_interrupt)
            self._resources = stack.pop_all()
        self.capacity = min(self._replicas.capacity, MAX_SENT_WINDOWS)
        self.window_samples = self._windowing.max_samples

    def close(self) -> None:
        self._resources.close()

    def prepare(self, options: SpeechOptions) -> None:
        """Each replica loads further models as it needs them."""

    def windowing(self, options: SpeechOptions, interrupt: Interrupt) -> Windowing:
        return self._windowing

    def language_odds(self, asked: LanguageQuestion, interrupt: Interrupt) -> dict[str, float]:
        return self._ask(LocalListener.language_odds, asked, interrupt)

    def hear(self, asked: WindowQuestion, interrupt: Interrupt) -> Heard:
        return self._ask(LocalListener.hear, asked, interrupt)

    def _ask(
        self,
        method: Callable[[LocalListener, Any, Interrupt], Result],
        argument: object,
        interrupt: Interrupt,
    ) -> Result:
        return result_or_cancel(self._replicas.submit(method, argument), interrupt)
