"""Our algorithm for two groups, as one would write it in eager PyTorch."""

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits


def network(n_features, width):
    torch.manual_seed(0)
    torch.set_num_threads(1)  # faster than several on batches this small
    layers = torch.nn.Linear(n_features, width), torch.nn.ReLU(), torch.nn.Linear(width, 1)
    return torch.nn.Sequential(*layers, torch.nn.Flatten(0))


def energy_u_statistic(a, b):
    within = sum((s[:, None] - s).abs().sum() / (len(s) * (len(s) - 1)) for s in (a, b))
    return 2 * (a[:, None] - b).abs().mean() - within


def tensor(values):
    return torch.as_tensor(values, dtype=torch.float32)


def frontier(train, test, regression, half=128):
    center, scale = (train.y.mean(), train.y.std()) if regression else (0, 1)
    X, y = tensor(train.X), tensor((train.y - center) / scale)
    members = [torch.as_tensor(np.flatnonzero(train.group == g)) for g in (0, 1)]
    loss_weight = tensor(np.repeat([len(rows) / len(y) / half for rows in members], half))
    n_steps = int(max(1000, 25 * len(y) ** 0.5))
    alpha = (1.5 if regression else 0.6) * train.X.var(axis=0).sum() ** 0.75 / len(y)
    for weight in 0, 0.5, 1.5, 5, 20:
        model = network(X.shape[1], 32)
        solver = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=alpha)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(solver, n_steps)
        for _ in range(n_steps):
            rows = torch.cat([m[torch.randint(len(m), (half,))] for m in members])
            out = model(X[rows])
            if regression:
                scores, losses = out, (out - y[rows]) ** 2
            else:
                scores = out.sigmoid()
                losses = binary_cross_entropy_with_logits(out, y[rows], reduction="none")
            _step(solver, losses @ loss_weight + weight * energy_u_statistic(*scores.split(half)))
            schedule.step()
        out = model(tensor(test.X)).detach().double()
        yield (
            (out.numpy() * scale + center, None)
            if regression
            else (out.sigmoid().numpy(), out.numpy() > 0)
        )


def stream(X, y, group, batch_size, weight, width):
    """The online algorithm for regression, with the Δ-corrected loss."""
    model = network(X.shape[1], width)
    solver = torch.optim.Adam(model.parameters(), lr=0.01)
    X, y, is_one = tensor(X), tensor(y), torch.as_tensor(group == 1)
    start, counts = 0, [0, 0]
    for stop, last in enumerate(group.tolist(), start=1):
        counts[last] += 1
        n = stop - start
        if n < batch_size or min(counts) < 2:
            continue
        out, one = model(X[start:stop]), is_one[start:stop]
        loss_weight = 1 / n if n == batch_size else torch.where(one == last, 0.5, 1.0) / (n - 1)
        loss = (loss_weight * (out - y[start:stop]) ** 2).sum()
        _step(solver, loss + weight * energy_u_statistic(out[~one], out[one]))
        start, counts = stop, [0, 0]
    return model


def _step(solver, objective):
    solver.zero_grad()
    objective.backward()
    solver.step()
