"""Search for the session settings with the lowest latency.

Settings are changed one at a time, on top of those accepted so far. To limit false positives over many trials, an
improvement must reproduce in a second measurement, and that measurement is the one reported.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import TYPE_CHECKING, ClassVar, Literal

from .base import BurnishError, Finding, Outcome, Pass, doc
from .capabilities import SessionSettings, SettingValue
from .context import Context, PassEvaluator, Speedup

if TYPE_CHECKING:
    import onnx_ir as ir

_UNIT_SPEEDUP = Speedup(1, 1, 1)


@dataclass(frozen=True)
class _SettingChange:
    section: Literal["options", "session", "io_binding"]
    key: str
    value: SettingValue

    def __str__(self) -> str:
        return f"{self.key}={str(self.value).lower() if isinstance(self.value, bool) else self.value}"

    def apply_to(self, settings: SessionSettings) -> SessionSettings:
        if self.section == "options":
            return replace(settings, options={**settings.options, self.key: self.value})
        if self.section == "session":
            return replace(settings, session={**settings.session, self.key: self.value})
        return replace(settings, io_binding=True)


@dataclass
class _SettingsSearch:
    model: ir.Model
    evaluator: PassEvaluator
    deadline: float
    settings: SessionSettings
    best_speedup: Speedup = _UNIT_SPEEDUP
    accepted_changes: dict[str, _SettingChange] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    last_measurement_seconds: float = 0

    def has_time(self) -> bool:
        """Whether one more measurement is expected to finish before `deadline`."""
        return monotonic() + self.last_measurement_seconds < self.deadline

    def try_change(self, change: _SettingChange) -> None:
        try:
            code, result = self._evaluate_change(change)
        except BurnishError as error:
            code, result = "failed", f"failed: {str(error).splitlines()[0]}"
        self.findings.append(Finding(f"{change}: {result}", code=code))

    def _evaluate_change(self, change: _SettingChange) -> tuple[str, str]:
        """Accept `change` if it is an improvement. Return the finding's code and text."""
        settings = change.apply_to(self.settings)
        first = self._measure_speedup(settings)
        if not self._is_improvement(first):
            return "not_faster", f"{first}, no significant improvement"
        if not self.has_time():
            return "timeout", f"{first}, not confirmed before the timeout"
        repeat = self._measure_speedup(settings)
        if not self._is_improvement(repeat):
            return "not_reproduced", f"{first}, but {repeat} when repeated"
        self.settings, self.best_speedup, self.accepted_changes[change.key] = settings, repeat, change
        return "accepted", f"{repeat}, accepted"

    def _measure_speedup(self, settings: SessionSettings) -> Speedup:
        start = monotonic()
        speedup = self.evaluator.measure_speedup(self.model, self.model, settings)
        self.last_measurement_seconds = monotonic() - start
        return speedup

    def _is_improvement(self, speedup: Speedup) -> bool:
        """Speedups are relative to the initial settings, so the 95% CI must lie above that of `best_speedup`."""
        return speedup.low > self.best_speedup.high


@dataclass(frozen=True, kw_only=True)
class Tune(Pass):
    """Benchmark thread counts, optimization levels, provider options and IO binding, and keep significant speedups.

    Settings given in the recipe's `target` are not changed.
    """

    name: ClassVar[str] = "tune"
    exact: ClassVar[bool] = True

    seconds: float = field(default=60, metadata=doc("The timeout of the search.", exclusiveMinimum=0))
    options: Mapping[str, tuple[str | int | float | bool, ...]] = field(
        default_factory=dict, metadata=doc("More provider options to try, each with a list of values.")
    )
    io_binding: bool = field(
        default=True,
        metadata=doc("Try IO binding. Turn it off if the application's tensors cannot stay on the device."),
    )

    def run(self, model: ir.Model, context: Context) -> Outcome:
        evaluator = context.bench
        if evaluator is None or not evaluator.is_on_target:
            flag = "--no-eval" if evaluator is None else "--simulate"
            note = f"tune was skipped: {flag} runs nothing on {context.target.name}."
            return Outcome(model, changed=False, summary="skipped", notes=(note,))

        search = _SettingsSearch(model, evaluator, monotonic() + self.seconds, context.settings)
        changes = list(self._generate_changes(context))
        for change in changes:
            if not search.has_time():
                break
            context.set_status(f"Tuning: {change}")
            search.try_change(change)

        trial_count = len(search.findings)
        accepted_text = ", ".join(map(str, search.accepted_changes.values()))
        unchanged_text = f"none of {trial_count} settings was significantly faster"
        return Outcome(
            model,
            changed=False,
            summary=f"{accepted_text}: {search.best_speedup}" if accepted_text else unchanged_text,
            counts={"tried": trial_count, "kept": len(search.accepted_changes)},
            findings=tuple(search.findings),
            notes=tuple(self._generate_notes(search, changes[trial_count:])),
            settings=search.settings if accepted_text else None,
        )

    def _generate_changes(self, context: Context) -> Iterator[_SettingChange]:
        """Yield the candidate changes in descending order of expected speedup."""
        current_settings, on_cpu = context.settings, context.target.is_cpu
        defaults = context.target.tunable_options
        tunable_options = {key: values for key, values in defaults.items() if key not in current_settings.options}
        for key, values in {**tunable_options, **self.options}.items():
            yield from (_SettingChange("options", key, value) for value in values)

        core_count = os.process_cpu_count() or 1
        session: dict[str, tuple[SettingValue, ...]] = {
            # On a device, threads serve only the nodes that fell back to the CPU.
            "intra_op_num_threads": _list_thread_counts(core_count) if on_cpu else (1,),
            "graph_optimization_level": ("extended", "basic"),
            "execution_mode": ("parallel",) if on_cpu and core_count > 1 else (),
        }
        for key, values in session.items():
            if key not in current_settings.session:
                yield from (_SettingChange("session", key, value) for value in values)

        if self.io_binding and not current_settings.io_binding:
            yield _SettingChange("io_binding", "io_binding", True)

    def _generate_notes(self, search: _SettingsSearch, untried: list[_SettingChange]) -> Iterator[str]:
        if untried:
            names = ", ".join(map(str, untried))
            yield f"tune reached its timeout of {self.seconds:g} s before trying {names}. Raise `seconds` to try them."
        if "io_binding" in search.accepted_changes:
            yield "IO binding is faster only if the application keeps its tensors on the device between runs."


def _list_thread_counts(core_count: int) -> tuple[int, ...]:
    """The runtime's default is one thread for each physical core, which may be `core_count // 2`."""
    return tuple(count for count in dict.fromkeys((core_count // 2, core_count, core_count // 4, 1)) if count)
