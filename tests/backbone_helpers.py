"""A user's model, and a study of any backbone on the pattern images."""

from tuner.config.loader import load_study

# It has BatchNorm and functional dropout, and imports a sibling module.
FACTORY_SOURCE = """
from torch import nn
from torch.nn import functional as F
from widths import WIDTH

IMAGE_SIZE = 12
MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.25, 0.3)


class Encoder(nn.Module):
    def __init__(self, shape):
        super().__init__()
        channels, height, width = shape
        self.project = nn.Conv2d(channels, WIDTH, (height, width))
        self.norm = nn.BatchNorm2d(WIDTH)

    def forward(self, images):
        features = self.norm(self.project(images)).flatten(1)
        return F.dropout(features, 0.2, self.training)


def build_model(shape):
    return Encoder(shape)
"""
FACTORY_FEATURE_COUNT = 48


def write_factory(directory, source=FACTORY_SOURCE):
    """Return the study's keys that select it."""
    (directory / "widths.py").write_text(f"WIDTH = {FACTORY_FEATURE_COUNT}\n")
    (directory / "encoder.py").write_text(source)
    return {"code": "encoder.py", "model": {"name": "code/encoder", "dropout": 0}}


def load_backbone_study(workspace, **changes):
    changes = {"objectives": ["contreg"], "training": {"epochs": 2, "lr": 1e-3}} | changes
    return load_study(workspace.write_study(**changes))
