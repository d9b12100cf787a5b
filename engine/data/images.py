"""A dataset in a directory of images."""

from dataclasses import replace

import numpy as np

from ..support.errors import DataError
from .batching import BatchRanges, DataRequest, LazyDataset, ShapeRanges
from .dataset import DataBatch
from .discovery import DataSource
from .feeds import DiskBuffer
from .image_transforms import ImageInput
from .inputs import Array
from .label_tables import list_labelled_members
from .synthetic.generator import FeedGenerator

MAX_PIXEL_BUFFER_BYTES = 2 << 30
"""Holds 14,000 decoded images of 224x224. Further images are decoded at every read."""


def open_images(source: DataSource, request: DataRequest) -> LazyDataset:
    image_input = ImageInput.from_request(request)
    model_input = image_input.model_input
    if request.is_lossy:
        image_input.check_normalization()
    request.extremes.update(image_input.list_extremes())
    complete_feed = FeedGenerator.create_feed_completer({model_input.name}, "image", request)
    axis = request.create_leading_batch_axis(model_input) if "N" in image_input.layout else None
    size = request.resolve_batch_size(axis)

    all_names, all_labels = list_labelled_members(source, request)
    selected_indices = request.select_sample_indices(len(all_names))
    count = len(selected_indices)
    names = [all_names[index] for index in selected_indices]
    labels = all_labels and [all_labels[index] for index in selected_indices]
    batches = BatchRanges(count, size)

    shapes = ShapeRanges(request.inputs)
    for sample_range in request.progress.track_items(iter(batches), f"Checking {source.path.name}", len(batches)):
        sizes = {image_input.read_output_size(source.path / names[index]) for index in sample_range}
        if len(sizes) > 1:
            raise DataError(f"The images in {source.path} differ in size and cannot be batched. Set `image.size`.")
        row_count = (axis and request.get_fixed_batch_size(axis)) or len(sample_range)
        shapes.add_shape(model_input.name, image_input.get_input_shape(row_count, sizes.pop()))
    disk_buffer = DiskBuffer[Array](request.temporary_directory, MAX_PIXEL_BUFFER_BYTES)

    def load_pixels(index: int) -> Array:
        if index in disk_buffer:
            return disk_buffer[index]
        pixels = image_input.decode_image(source.path / names[index])
        disk_buffer.try_write(index, pixels)
        return pixels

    def read_batch(index: int) -> DataBatch:
        sample_range = batches[index]
        samples = names[sample_range.start : sample_range.stop]
        image_paths = [source.path / name for name in samples]
        pixels = np.stack(np.broadcast_arrays(*map(load_pixels, sample_range)))
        feed = {model_input.name: model_input.convert_data(image_input.convert_pixels(pixels), str(image_paths[0]))}
        batch_labels = labels and labels[sample_range.start : sample_range.stop]
        batch = request.create_batch(complete_feed(feed, index), axis, samples, batch_labels, image_paths)
        return replace(batch, locate_image=image_input.locate_image)

    shapes.add_feed(read_batch(0).feed)
    details = (image_input.describe_preprocessing(),)
    return LazyDataset(read_batch, len(batches), count, shapes, source.path.name, labels is not None, details)
