"""Record the abs max of named values while simulated models are evaluated, which spares a separate run of the data."""

import math
from collections.abc import Collection, Mapping
from threading import Lock

import onnx_ir as ir

from burnish.passes import probe_builder, probes

from ..tasks.base import Outputs

_OUTPUT_PREFIX = "burnish_abs_max/"


class RangeWatcher:
    def __init__(self, names: Collection[str] = (), batch_count: int = 0) -> None:
        self._names, self._pending_batches = frozenset(names), set(range(batch_count))
        self._abs_maxima: dict[str, float] = {}
        self._lock = Lock()

    def add_probes(self, model: ir.Model) -> None:
        """Give `model` one more output for each watched value of its main graph."""
        if not self._names:
            return
        values = (*model.graph.inputs, *(value for node in model.graph for value in node.outputs))
        reductions = [probes.Reduction(value, _reduce_to_fp32_abs_max) for value in values if value.name in self._names]
        first_index = len(model.graph.outputs)
        probed = probes.ProbeModel(model, reductions, in_place=True).reduction_names
        for reduction, output in zip(probed, model.graph.outputs[first_index:], strict=True):
            output.name = f"{_OUTPUT_PREFIX}{reduction.value.name}"

    def consume_probes(self, index: int, outputs: Outputs) -> Outputs:
        """Record the probes among the `outputs` of batch `index`, and return the other outputs."""
        probed = [name for name in outputs if name.startswith(_OUTPUT_PREFIX)] if self._names else []
        if not probed:
            return outputs
        with self._lock:
            self._pending_batches.discard(index)
            for output in probed:
                name, abs_max = output.removeprefix(_OUTPUT_PREFIX), float(outputs[output])
                self._abs_maxima[name] = max(
                    self._abs_maxima.get(name, 0), math.inf if math.isnan(abs_max) else abs_max
                )
        return {name: value for name, value in outputs.items() if not name.startswith(_OUTPUT_PREFIX)}

    def get_abs_maxima(self) -> Mapping[str, float] | None:
        """None until every watched value has been observed, and every batch has run."""
        return self._abs_maxima if not self._pending_batches and self._abs_maxima.keys() >= self._names else None


def _reduce_to_fp32_abs_max(builder: probe_builder.ProbeBuilder, value: ir.Value) -> ir.Value:
    is_fp32 = value.dtype == ir.DataType.FLOAT
    return probes.reduce_to_abs_max(builder, value if is_fp32 else builder.add_cast(value, ir.DataType.FLOAT))
