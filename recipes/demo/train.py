"""Train the demo classifier, and write `digits.onnx` and `digits.npz` beside this file.

Needs torch and scikit-learn: `python recipes/demo/train.py`.
"""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

DIRECTORY = Path(__file__).parent
HELD_OUT = 360
EPOCHS = 15
BATCH_SIZE = 64


def normalized(convolution: nn.Conv2d | nn.ConvTranspose2d) -> list[nn.Module]:
    return [convolution, nn.BatchNorm2d(convolution.out_channels), nn.ReLU()]


def build_network() -> nn.Module:
    """The 8 by 8 image is enlarged to 16 by 16 by a learned ConvTranspose, then reduced to ten scores."""
    return nn.Sequential(
        *normalized(nn.Conv2d(1, 16, 3, padding=1, bias=False)),
        *normalized(nn.ConvTranspose2d(16, 16, 3, stride=2, padding=1, output_padding=1, bias=False)),
        *normalized(nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False)),
        *normalized(nn.Conv2d(32, 64, 3, stride=2, padding=1, bias=False)),
        nn.Flatten(),
        nn.Linear(64 * 4 * 4, 10),
    )


def train(network: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> None:
    batches = [part for _ in range(EPOCHS) for part in torch.randperm(len(images)).split(BATCH_SIZE)]
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=5e-3, total_steps=len(batches))
    for batch in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    network.eval()


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    seen, unseen, seen_labels, unseen_labels = train_test_split(
        images, digits.target.astype(np.int64), test_size=HELD_OUT, stratify=digits.target, random_state=0
    )
    network = build_network()
    train(network, torch.from_numpy(seen), torch.from_numpy(seen_labels))
    torch.onnx.export(
        network,
        (torch.from_numpy(unseen[:2]),),
        DIRECTORY / "digits.onnx",
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        do_constant_folding=False,  # Leaves the batch norms for Burnish to fold.
        dynamo=False,
    )
    np.savez_compressed(DIRECTORY / "digits.npz", image=unseen, labels=unseen_labels)
    correct = (network(torch.from_numpy(unseen)).argmax(1).numpy() == unseen_labels).sum()
    print(f"{correct} of {HELD_OUT} held-out images are classified correctly.")


if __name__ == "__main__":
    main()
