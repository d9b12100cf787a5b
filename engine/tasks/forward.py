"""One stateless run of a single component."""

from dataclasses import dataclass

from burnish.passes import context

from .base import Call, Outputs, TaskName, TaskRun


@dataclass(frozen=True)
class ForwardTask:
    main_component: str
    name: TaskName = "forward"

    @property
    def input_component(self) -> str:
        return self.main_component

    def run_batch(self, feed: context.Tensors, reference: Outputs | None) -> TaskRun[Outputs]:
        return (yield Call(self.main_component, feed, is_last=True))
