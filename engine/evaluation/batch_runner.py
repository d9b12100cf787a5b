"""Run the job's task on batches, with the sessions that a `SessionSpec` describes."""

import time
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from burnish.passes import context, deterministic_random, traversal

from ..data.dataset import DataBatch, Dataset
from ..runtime.device_session import DeviceSession
from ..runtime.retained_values import RetainedValue
from ..runtime.session import Session
from ..support.indexed_file import IndexedFile
from ..tasks.base import Call, Outputs, Task, TaskRun
from ..tasks.generation import GenerationTask
from .range_watcher import RangeWatcher
from .session_pool import SessionPool, SessionSpec

type CallRunner = Callable[[Call], Outputs]


@dataclass
class BatchRunner:
    task: Task
    dataset: Dataset
    pool: SessionPool
    get_source_spec: Callable[[], SessionSpec]
    """Returns the source on the CPU, from which the feeds of every component are taken."""
    directory: Path
    range_watcher: RangeWatcher = field(default_factory=RangeWatcher)
    _startup_times: dict[Hashable, tuple[float, float]] = field(default_factory=dict)
    _added_batches: list[DataBatch] = field(default_factory=list)
    _stored_outputs: dict[Hashable, IndexedFile[Outputs]] = field(default_factory=dict)
    _timed_calls: dict[Hashable, list[Call]] = field(default_factory=dict)

    def add_batch(self, batch: DataBatch) -> int:
        """Register a batch that is not part of the dataset, and return its index, which follows the dataset's."""
        self._added_batches.append(batch)
        return len(self.dataset) + len(self._added_batches) - 1

    def get_batch(self, index: int) -> DataBatch:
        count = len(self.dataset)
        return self.dataset[index] if index < count else self._added_batches[index - count]

    def get_reference(self, index: int) -> Outputs | None:
        """Return the source's free generation, which every other model follows. None for other tasks."""
        if not isinstance(self.task, GenerationTask):
            return None
        references = self._get_store("references")
        if index not in references:
            run = self.task.run_batch(self.get_batch(index).feed, None)
            references[index] = complete_run(run, self.bind_sessions(self.get_source_spec(), index))
        return references[index]

    def get_feed(self, spec: SessionSpec, index: int) -> dict[str, Any]:
        """Return a typical feed of `spec.model` for batch `index`: for a decoder, that of a decode step."""
        return self.get_timed_feeds(spec, index)[-1]

    def get_timed_feeds(self, spec: SessionSpec, index: int) -> list[dict[str, Any]]:
        calls = self.get_timed_calls(spec, index)
        return [build_feed(spec, call.feed, index) for call in calls if call.component == spec.component]

    def get_timed_calls(self, spec: SessionSpec, index: int) -> list[Call]:
        """Return the calls that stand for batch `index` in a benchmark, with uncast feeds."""
        key = index, spec.cache_key if spec.task else None
        if (calls := self._timed_calls.pop(key, None)) is None:
            calls = []
            for call in self.iter_calls(spec if spec.task else self.get_source_spec(), index):
                calls += [call] * call.is_timed
                if call.is_timed and call.phase in ("forward", "decode"):
                    break
        self._timed_calls = {**dict(list(self._timed_calls.items())[-1:]), key: calls}  # A model's and its baseline's.
        return calls

    def iter_calls(
        self, spec: SessionSpec, index: int, run: TaskRun[object] | None = None, pinned: Sequence[SessionSpec] = ()
    ) -> Iterator[Call]:
        """Yield each call of `run`, by default the task's on batch `index`, before `spec` runs it."""
        run, run_call = run or self._start_run(spec, index), self.bind_sessions(spec, index, pinned=pinned)
        call = next(run)
        while True:
            yield call
            try:
                call = run.send(run_call(replace(call, state_outputs=frozenset())))
            except StopIteration:
                return

    def iter_feeds(
        self, component: str, index: int, run: TaskRun[object] | None = None, pinned: Sequence[SessionSpec] = ()
    ) -> Iterator[context.Tensors]:
        """Yield each feed that the source's `component` receives for batch `index`."""
        for call in self.iter_calls(self.get_source_spec(), index, run, pinned):
            if call.component == component:
                yield call.feed
                if call.is_last:
                    return

    def run_batch(
        self, spec: SessionSpec, index: int, transform: Callable[[context.Tensors], context.Tensors] | None = None
    ) -> Outputs:
        """`transform` is applied to each feed of every component."""
        run_call = self.bind_sessions(spec, index, reuses_encoder=transform is None)

        def run_transformed(call: Call) -> Outputs:
            return run_call(replace(call, feed=transform(call.feed)) if transform else call)

        return complete_run(self._start_run(spec, index), run_transformed)

    def run_batches(self, spec: SessionSpec, indices: Sequence[int]) -> Generator[tuple[DataBatch, Outputs]]:
        """Yield each batch with its outputs. Running more than one other spec meanwhile evicts this one's session."""

        def run_task(index: int, session: Session | None) -> tuple[DataBatch, Outputs]:
            batch = self.get_batch(index)
            run = (spec.task or self.task).run_batch(batch.feed, self.get_reference(index))
            return batch, complete_run(run, self.bind_sessions(spec, index, session))

        return self._map_batches(run_task, spec, indices)

    def collect_tensors(
        self, spec: SessionSpec, indices: Sequence[int], names: Sequence[str]
    ) -> Generator[Iterator[Outputs]]:
        """For each batch, yield the outputs `names` of `spec.model` on each feed that the source's component gets.

        If a decoder's steps run the nodes of its prefill, one prefill computes the activations of all but the last.
        """
        task = self.task

        def iter_outputs(index: int, session: Session | None) -> Iterator[Outputs]:
            pinned = [] if self.task.name == "forward" else [spec, *self.get_source_spec().component_specs.values()]
            run = None
            if isinstance(task, GenerationTask) and not task.encoder and not _has_separate_steps(task, spec):
                run = task.run_whole_sequence(
                    self.get_batch(index).feed, self.get_reference(index) or {}, with_step=True
                )
            for feed in self.iter_feeds(spec.component, index, run, pinned):
                yield (session or self.pool.get_session(spec, pinned)).run(build_feed(spec, feed, index), names)

        def run_feeds(index: int, session: Session | None) -> Iterator[Outputs]:
            outputs = iter_outputs(index, session)
            return iter(list(outputs)) if session else outputs  # A worker thread must not defer its work.

        return self._map_batches(run_feeds, spec, indices)

    def get_startup_times(self, spec: SessionSpec, index: int) -> tuple[float, float]:
        """Return the seconds of the first load and the first run, summed over the components of `spec`."""
        parts = spec.component_specs
        if any(part.session_key not in self._startup_times for part in parts.values()):
            run_call = self.bind_sessions(spec, index, reuses_encoder=False)
            for call in self.get_timed_calls(spec, index):
                run_call(call)
        times = [self._startup_times[part.session_key] for part in parts.values()]
        return sum(load for load, _ in times), sum(first_run for _, first_run in times)

    def bind_sessions(
        self,
        spec: SessionSpec,
        index: int,
        session: Session | None = None,
        pinned: Sequence[SessionSpec] = (),
        *,
        reuses_encoder: bool = True,
    ) -> CallRunner:
        """Return a function that runs the calls for batch `index`, in `session` if it is given."""
        parts = spec.component_specs
        pinned = [*pinned, *parts.values()]

        def run_session(call: Call) -> Outputs:
            part = parts[call.component]
            opened = session or self.pool.get_session(part, pinned)
            feed, start = build_feed(part, call.feed, index), time.perf_counter()
            if call.state_outputs and isinstance(opened, DeviceSession):
                outputs = opened.run_retaining(feed, call.state_outputs)
            else:
                outputs = opened.run(
                    {name: _fetch_tensor(tensor) for name, tensor in feed.items()} if call.state_outputs else feed
                )
            self._startup_times.setdefault(part.session_key, (opened.load_seconds, time.perf_counter() - start))
            return self.range_watcher.consume_probes(index, outputs)

        def run_call(call: Call) -> Outputs:
            # The trials of a decoder share their encoder, whose outputs are stored.
            if call.phase != "encode" or call.component == spec.component or not reuses_encoder:
                return run_session(call)
            store = self._get_store(parts[call.component].session_key)
            if index not in store:
                store[index] = run_session(call)
            return store[index]

        return run_call

    def _start_run(self, spec: SessionSpec, index: int) -> TaskRun[Outputs]:
        return (spec.task or self.task).run_batch(self.get_batch(index).feed, self.get_reference(index))

    def _get_store(self, key: Hashable) -> IndexedFile[Outputs]:
        if key not in self._stored_outputs:
            self._stored_outputs[key] = IndexedFile(self.directory)
        return self._stored_outputs[key]

    def _map_batches[Result](
        self, function: Callable[[int, Session | None], Result], spec: SessionSpec, indices: Sequence[int]
    ) -> Generator[Result]:
        if spec.worker_count == 1:
            yield from (function(index, None) for index in indices)
            return
        session = self.pool.get_session(spec)  # The pool is not thread-safe.
        with ThreadPoolExecutor(spec.worker_count) as executor:
            yield from executor.map(lambda index: function(index, session), indices, buffersize=spec.worker_count)


def complete_run[Result](run: TaskRun[Result], run_call: CallRunner) -> Result:
    """Answer each call of `run` with `run_call`, and return its result."""
    try:
        call = next(run)
        while True:
            call = run.send(run_call(call))
    except StopIteration as stop:
        result: Result = stop.value
        return result


def build_feed(spec: SessionSpec, feed: context.Tensors, index: int) -> dict[str, Any]:
    """Cast `feed` to the input types of `spec.model`, and add its switches and random seeds."""
    cast = {name: _cast_tensor(feed[name], dtype) for name, dtype in spec.input_dtypes.items() if name in feed}
    return {**cast, **spec.switches, **(deterministic_random.create_batch_feed(index) if spec.is_seeded else {})}


def _has_separate_steps(task: GenerationTask, spec: SessionSpec) -> bool:
    return task.decoder.step is not task.decoder.prefill or any(map(traversal.get_subgraphs, spec.model.graph))


def _fetch_tensor(tensor: Any) -> Any:
    return tensor.fetch_array() if isinstance(tensor, RetainedValue) else tensor


def _cast_tensor(tensor: Any, dtype: np.dtype[Any] | None) -> Any:
    if isinstance(tensor, RetainedValue) and tensor.dtype != dtype:
        tensor = tensor.fetch_array()
    if isinstance(tensor, list):
        return [_cast_tensor(part, dtype) for part in tensor]
    if dtype is None or not isinstance(tensor, np.ndarray) or tensor.dtype == dtype:
        return tensor
    with np.errstate(over="ignore"):  # An input that overflows fp16 shows as inf in the outputs.
        return tensor.astype(dtype)
