"""Time a session whose inputs and outputs stay on its device."""

from collections.abc import Mapping
from time import perf_counter
from typing import Any

import numpy as np
import onnxruntime as ort

from ..targets.session_config import SessionConfig
from .ort_values import BFLOAT16_TENSOR, has_fixed_shape, is_numeric_tensor


def can_bind(session: Any, feed: Mapping[str, Any]) -> bool:
    if feed.keys() - {argument.name for argument in session.get_inputs()}:
        return False  # IO binding cannot determine the device of an overridable initializer.
    arguments = [*session.get_inputs(), *session.get_outputs()]
    return all(is_numeric_tensor(argument) and argument.type != BFLOAT16_TENSOR for argument in arguments)


class IoBindingTimer:
    """A callable that runs `feed` once and returns the elapsed seconds, including device synchronization.

    `outputs` has the static shape and dtype of each output. Graph capture requires it, because a replay
    writes to the buffers of the captured run.
    """

    def __init__(
        self, session: Any, config: SessionConfig, feed: Mapping[str, Any], outputs: Mapping[str, Any] | None = None
    ) -> None:
        self._session = session
        self._memory_type, self._device_index = config.target.memory_type, config.memory_index
        self._binding = session.io_binding()
        self._dynamic_outputs: list[str] = []
        if outputs:
            self._bind_buffers(feed, outputs)
        else:
            self._bind_dynamic_io(feed)
        self._binding.synchronize_inputs()
        # WebGPU's `synchronize_outputs` does not block. Its queue is ordered, so a buffer read acts as a fence.
        self._fence = self._create_buffer(np.zeros(4, np.float32)) if self._memory_type == "webgpu" else None

    def __call__(self) -> float:
        for name in self._dynamic_outputs:
            self._bind_output(name)
        start = perf_counter()
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()
        if self._fence is not None:
            self._fence.numpy()
        return perf_counter() - start

    def _bind_dynamic_io(self, feed: Mapping[str, Any]) -> None:
        for name, value in feed.items():
            # This copies the input immediately to the device of its consumer.
            self._binding.bind_cpu_input(name, np.asarray(value, order="C"))
        for output in self._session.get_outputs():
            self._bind_output(output.name)
            # A binding keeps the buffers of its last run, and rejects an output of a different shape.
            if not output.shape or not has_fixed_shape(output):
                self._dynamic_outputs.append(output.name)

    def _bind_buffers(self, feed: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        for name, value in feed.items():
            self._binding.bind_ortvalue_input(name, self._create_buffer(value))
        for name, value in outputs.items():
            self._binding.bind_ortvalue_output(name, self._create_buffer(value))

    def _bind_output(self, name: str) -> None:
        self._binding.bind_output(name, self._memory_type, self._device_index)

    def _create_buffer(self, value: Any) -> Any:
        array = np.asarray(value, order="C")
        if self._memory_type != "webgpu":
            return ort.OrtValue.ortvalue_from_numpy(array, self._memory_type, self._device_index)
        # WebGPU buffers belong to a session.
        buffer = self._session.create_ortvalue_from_shape_and_type(array.shape, array.dtype, self._memory_type)
        buffer.update_inplace(array)
        return buffer
