"""A dataset whose feeds are converted for a model with edited inputs."""

from collections.abc import Callable
from dataclasses import replace

import onnx_ir as ir

from burnish.passes import context

from .batching import LazyDataset
from .dataset import DataBatch, Dataset
from .extremes import ExtremeFeeds
from .inputs import InputSignature


def convert_dataset(
    dataset: Dataset, convert_feed: Callable[[context.Tensors], context.Tensors], model: ir.Model
) -> Dataset:
    """Return `dataset` with each feed converted by `convert_feed` to the inputs of `model`."""
    assert isinstance(dataset, LazyDataset)
    extremes, inputs = dataset.extreme_feeds, InputSignature(model)

    def read_batch(index: int) -> DataBatch:
        batch = dataset[index]
        feed = inputs.convert_feed(convert_feed(batch.feed), "The converted feed")
        return replace(batch, feed=feed, expected_outputs=None)

    transforms = {name: lambda _, name=name: convert_feed(extremes[name]) for name in extremes}
    return replace(
        dataset,
        read_batch=read_batch,
        details=(*dataset.details, f"converted to {inputs}"),
        extreme_feeds=ExtremeFeeds(dict, transforms),
        iter_alternatives=lambda: (convert_dataset(item, convert_feed, model) for item in dataset.iter_alternatives()),
    )
