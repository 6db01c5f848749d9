"""What LinearizedLaplace costs on many rows, and on a pretrained ResNet-18 with a new head, which needs timm."""

import argparse

import numpy as np
import torch
from measure import describe_machine, in_a_fresh_process, peak_bytes, print_table, seconds
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate
from torch.utils.data import DataLoader, TensorDataset, default_collate

from gp_deker import LinearizedLaplace


def on_many_rows(rows: int, width: int) -> list[object]:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(20, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 3))
    x, laplace = torch.randn(rows, 20), LinearizedLaplace(net, "classification", progress=False)
    fitting = seconds(lambda: laplace.fit(x, x[:, :3].argmax(1)))
    predicting = seconds(lambda: laplace.predict_proba(x))
    return [laplace.route_, sum(map(Tensor.numel, net.parameters())), rows, fitting, predicting, peak_bytes() / 1e9]


def on_a_resnet(path: str, side: int) -> list[object]:
    import timm

    def resized(rows: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        images, labels = default_collate(rows)
        return (interpolate(images.permute(0, 3, 1, 2) / 255, side, mode="bilinear") - 0.45) / 0.225, labels

    torch.manual_seed(0)
    data, net = np.load(path), timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    training, test = (
        TensorDataset(torch.tensor(data[f"x_{part}"][:count]), torch.tensor(data[f"y_{part}"][:count]).long())
        for part, count in (("train", 2000), ("test", 500))
    )
    loader, test_loader = (DataLoader(each, 16, collate_fn=resized) for each in (training, test))
    features: list[Tensor] = []
    with torch.no_grad():
        forward = seconds(lambda: features.extend(net(images) for images, _ in loader))
    net.requires_grad_(False).fc = head = nn.Linear(512, 10)
    optimizer, inputs = torch.optim.Adam(head.parameters(), lr=0.01), torch.cat(features)
    for _ in range(1000):
        optimizer.zero_grad()
        cross_entropy(head(inputs), training.tensors[1]).backward()
        optimizer.step()
    laplace = LinearizedLaplace(net, "classification", progress=False)
    fitting, memory = seconds(lambda: laplace.fit(loader)), peak_bytes() / 1e9
    logits = torch.cat([net(images).detach() for images, _ in test_loader]), laplace.predict_proba(test_loader).log()
    losses = [cross_entropy(each, test.tensors[1]).item() for each in logits]
    return [side, laplace.route_, forward, fitting, fitting / forward, memory, *losses]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", help="a file with x_train, y_train, x_test and y_test of CIFAR-10, for the ResNet")
    options = parser.parse_args()
    print(describe_machine("cpu"))
    if options.images:
        header = ["Pixels a side", "Route", "Forward, s", "Fit, s", "Ratio", "Peak GB", "Own log loss", "Log loss"]
        print_table("ResNet-18", header, [in_a_fresh_process(on_a_resnet, options.images, side) for side in (224, 64)])
    else:
        table = [in_a_fresh_process(on_many_rows, rows, width) for width in (32, 512) for rows in (5000, 50_000)]
        print_table("Three classes", ["Route", "Weights", "Rows", "Fit, s", "Prediction, s", "Peak GB"], table)
