"""The report of a run. The terminal, `report.json`, Markdown and HTML are all rendered from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from burnish.passes import base, context

from .divergence import Divergence
from .measurements import Accuracy, EquivalenceResult, ExecutionInfo, Latency, LimitCheck
from .placement import DeviceArithmetic, Placement
from .profile import Profile

FORMAT_VERSION = 1

Verdict = Literal["passed", "passed_on_generated_inputs", "unverified", "failed", "incomplete"]
RowKind = Literal["source", "exact", "lossy", "candidate"]
RowStatus = Literal["measured", "changed", "unchanged", "undone", "not_run"]


@dataclass(frozen=True)
class ComponentSize:
    size_bytes: int
    nodes: int


@dataclass(frozen=True, kw_only=True)
class Row:
    """The source, the model after one pass, or one candidate of a comparison. What was not measured is None."""

    name: str
    kind: RowKind
    status: RowStatus
    summary: str = ""
    component: str | None = None
    """The component that the pass ran on, in a bundle of several. The measurements are of the whole bundle."""
    size_bytes: int = 0
    nodes: int = 0
    components: Mapping[str, ComponentSize] = field(default_factory=dict)
    counts: Mapping[str, int] = field(default_factory=dict)
    shares: Mapping[str, float] = field(default_factory=dict)
    findings: tuple[base.Finding, ...] = ()
    notes: tuple[str, ...] = ()
    failures: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    """Limits that could not be checked, or that the samples cannot confirm."""
    coverage: tuple[base.Coverage, ...] = ()
    size_curve: tuple[base.SizePoint, ...] = ()
    seconds: float = 0.0
    cached: bool = False

    accuracy: Accuracy | None = None
    unseen: Accuracy | None = None
    """Accuracy on the holdout, which the pass used for neither calibration nor search."""
    exactness: EquivalenceResult | None = None
    latency: Latency | None = None
    placement: Placement | None = None
    refusal: str | None = None
    """Why the target would not run the model."""
    divergence: Divergence | None = None
    profile: Profile | None = None

    @property
    def title(self) -> str:
        return f"{self.name} ({self.component})" if self.component else self.name

    def with_components(self, components: Mapping[str, ComponentSize]) -> Row:
        """Return the row with the sizes of `components` replaced, and with the totals."""
        sizes = {**self.components, **components}
        size_bytes, nodes = sum(size.size_bytes for size in sizes.values()), sum(size.nodes for size in sizes.values())
        return replace(self, components=sizes, size_bytes=size_bytes, nodes=nodes)

    @property
    def has_model(self) -> bool:
        """False for a pass that changed nothing, was undone or did not run."""
        return self.status in ("measured", "changed")


@dataclass(frozen=True, kw_only=True)
class PipelineTrial:
    """One pipeline that `burnish optimize` tried. The first is the source itself."""

    name: str
    size_bytes: int = 0
    error: float | None = None
    """The relative error of the worst output, aggregated as the limits are."""
    witness: ExecutionInfo | None = None
    median_ms: float | None = None
    speedup: context.Speedup | None = None
    within_limits: bool = False
    chosen: bool = False
    needs: tuple[str, ...] = ()
    """The `--set` assignments under which it would have met the limits."""
    note: str = ""
    """Why it has no measurements, or why no relaxed limit would accept it."""
    checks: tuple[LimitCheck, ...] = ()


@dataclass(frozen=True)
class TargetInfo:
    name: str
    provider: str
    device: str | None
    """None if nothing ran on it."""
    arithmetic: DeviceArithmetic | None = None
    """The answers of the capability probe. None for the CPU, or if nothing ran on the target."""


@dataclass(frozen=True)
class DatasetInfo:
    description: str
    samples: int
    generated: bool
    labelled: bool


@dataclass(frozen=True)
class ComponentInfo:
    name: str
    file: str
    """Its path in the output directory."""
    source_size_bytes: int
    size_bytes: int


@dataclass(frozen=True, kw_only=True)
class Report:
    """The result of a run, and the evidence for its verdict."""

    format_version: int = FORMAT_VERSION
    verdict: Verdict
    name: str
    model: str
    target: TargetInfo
    data: DatasetInfo | None
    rows: tuple[Row, ...]
    task: str = "forward"
    components: tuple[ComponentInfo, ...] = ()
    trials: tuple[PipelineTrial, ...] = ()
    notes: tuple[str, ...] = ()
    output: str | None = None
    """The output directory that was written."""
    files: tuple[str, ...] = ()
    recipe: str = ""
    environment: Mapping[str, str] = field(default_factory=dict)
    created: str = ""
    seconds: float = 0.0

    @property
    def exit_code(self) -> int:
        return 1 if self.verdict in ("failed", "incomplete") else 0

    @property
    def passed(self) -> bool:
        """The model was evaluated and met every limit."""
        return self.verdict in ("passed", "passed_on_generated_inputs")

    @property
    def source(self) -> Row:
        return self.rows[0]

    @property
    def result(self) -> Row:
        """The row that describes the model that was written."""
        return find_result_row(self.rows)

    @property
    def reasons(self) -> tuple[str, ...]:
        """Why the run failed or is incomplete."""
        return tuple(f"{row.title}: {text}" for row in self.rows for text in (*row.failures, *row.unchecked))

    def _repr_html_(self) -> str:
        from ..rendering.html_report import render_notebook_view

        return render_notebook_view(self)


def find_result_row(rows: tuple[Row, ...]) -> Row:
    return next(row for row in reversed(rows) if row.has_model)


def compute_verdict(rows: tuple[Row, ...], data: DatasetInfo | None) -> Verdict:
    if any(row.failures for row in rows):
        return "failed"
    if any(row.unchecked for row in rows):
        return "incomplete"
    if data is None:
        return "unverified"
    lossy = any(row.kind in ("lossy", "candidate") and row.has_model for row in rows)
    return "passed_on_generated_inputs" if lossy and data.generated else "passed"
