import json
from pathlib import Path

import torch
from torch.utils.data import TensorDataset


def read_points(path):
    x = torch.linspace(-1, 1, 100)[:, None]
    return TensorDataset(x, json.loads(Path(path).read_text())["slope"] * x)
