"""The data that Olive's ResNet-50 workflow in peers.py loads: the same images, prepared in the same way."""

import csv
from pathlib import Path

import numpy as np
from olive.data.registry import Registry
from PIL import Image

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def preprocess_image(path):
    image = Image.open(path).convert("RGB")
    width, height = (round(side * 256 / min(image.size)) for side in image.size)
    left, top = (width - 224) // 2, (height - 224) // 2
    image = image.resize((width, height), Image.Resampling.BILINEAR).crop((left, top, left + 224, top + 224))
    return ((np.asarray(image, np.float32) / 255 - MEAN) / STD).transpose(2, 0, 1)


@Registry.register_dataset()
def load_labelled_images(directory):
    with Path(directory, "labels.csv").open(newline="") as file:
        return [
            ({"pixel_values": preprocess_image(Path(directory, row["file"]))}, int(row["label"]))
            for row in csv.DictReader(file)
        ]


@Registry.register_post_process()
def predict_class(logits):
    return logits.argmax(-1)
