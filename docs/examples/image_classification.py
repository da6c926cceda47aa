"""Classifies images at their own sizes with ResNet-50, without resizing or padding.

Usage: image_classification.py [image ...]. Without any, it takes crops of the portrait that comes with Matplotlib.
"""

import sys

import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from transformers import AutoModelForImageClassification

import torch_ragged as nested

NAME = "microsoft/resnet-50"
MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])  # of ImageNet


def portraits() -> list[Image.Image]:
    whole = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).reduce(2)
    return [whole, whole.crop((60, 0, 200, 110)), whole.crop((70, 150, 190, 300))]


def main(paths: list[str]) -> None:
    model = AutoModelForImageClassification.from_pretrained(NAME)
    pixels = [torch.from_numpy(np.array(image.convert("RGB"))) for image in [*map(Image.open, paths)] or portraits()]
    images = [((each / 255 - MEAN) / DEVIATION).permute(2, 0, 1) for each in pixels]
    batch = nested.nested_tensor(images)
    with torch.no_grad():
        ragged = nested.per_item(model)(batch).logits
        padded = model(batch.to_padded_tensor(0)).logits
        alone = torch.cat([model(image[None]).logits for image in images])
    for image, ours, theirs, expected in zip(images, ragged, padded, alone, strict=True):
        label = model.config.id2label[int(ours.argmax())]
        errors = [(logits - expected).abs().max().item() for logits in (ours, theirs)]
        print(f"{tuple(image.shape[1:])} {label}: off by {errors[0]:.1e} from the image alone; padded {errors[1]:.1e}")
    torch.testing.assert_close(ragged, alone, atol=1e-3, rtol=0)


if __name__ == "__main__":
    main(sys.argv[1:])
