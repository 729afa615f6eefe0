"""Records what torchvision computes, so that the tests can compare without installing it.

After `launch/test-torch.sh`, in tests/:

    ../.venv-torch/bin/python -m pytorch.record_torchvision
"""

from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from pytorch.inputs import BOXES, JITTERS, SHAPES, SIGMAS, image, resnet_input, summary, weights
from torchvision import transforms
from torchvision.transforms import functional as F

DRAWS = 4000
BICUBIC = transforms.InterpolationMode.BICUBIC


def operations():
    x = torch.from_numpy(image())
    steps = [F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue]
    jittered = []
    for factors, order in JITTERS:
        y = x
        for i in order:
            y = steps[i](y, factors[i])
        jittered.append(y)
    photo = F.to_pil_image(x).resize((48, 32), Image.Resampling.BICUBIC)
    return {
        "crop": [F.resized_crop(x, *box, [16, 16], BICUBIC).clamp(0, 1) for box in BOXES],
        "jitter": jittered,
        "grey": F.rgb_to_grayscale(x),
        "blur": [F.gaussian_blur(x, [23, 23], [sigma, sigma]) for sigma in SIGMAS],
        "solarize": F.solarize(x, 0.5),
        "photo": np.asarray(photo),
        "centre": np.asarray(F.center_crop(F.resize(photo, 16, BICUBIC), 14)),
    }


def draws():
    crop, jitter = transforms.RandomResizedCrop(1), transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)
    boxes = [
        [crop.get_params(torch.empty(3, *shape), crop.scale, crop.ratio) for _ in range(DRAWS)]
        for shape in SHAPES
    ]
    ranges = jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue
    chosen = [jitter.get_params(*ranges) for _ in range(DRAWS)]
    whole = transforms.Compose(
        [
            transforms.RandomResizedCrop(16, interpolation=BICUBIC),
            transforms.Lambda(lambda y: y.clamp(0, 1)),
            transforms.RandomApply([jitter], 0.8),
            transforms.RandomGrayscale(0.2),
            transforms.RandomApply([transforms.GaussianBlur(23)], 0.1),
            transforms.RandomSolarize(0.5, 0.2),
            transforms.RandomHorizontalFlip(),
        ]
    )
    x = torch.from_numpy(image())
    return {
        "boxes": np.array(boxes, np.int16),
        "orders": np.array([each[0].numpy() for each in chosen], np.int8),
        "factors": np.array([each[1:] for each in chosen], np.float32),
        "views": summary(np.stack([whole(x) for _ in range(DRAWS)])),
    }


def resnets():
    found = {}
    for name in "resnet18", "resnet34", "resnet50":
        net = torchvision.models.get_model(name).double()
        net.fc = torch.nn.Identity()
        start = {n: t for n, t in net.state_dict().items() if "num_batches" not in n}
        names = sorted(start)
        found[f"{name}/names"] = names
        found[f"{name}/deviations"] = [start[n].std() for n in names]
        net.load_state_dict({n: torch.from_numpy(weights(n, t.shape)) for n, t in start.items()})
        views = torch.from_numpy(resnet_input()).movedim(-1, 2)
        with torch.no_grad():
            found[f"{name}/train"] = [net.train()(view)[:, :32] for view in views]
            found[f"{name}/eval"] = [net.eval()(view)[:, :32] for view in views]
    return found


if __name__ == "__main__":
    torch.manual_seed(0)
    recorded = {k: np.asarray(v) for k, v in (operations() | draws() | resnets()).items()}
    np.savez_compressed(Path(__file__).with_name("torchvision.npz"), **recorded)
