"""`kernel_penalty` in a PyTorch loop on Adult, against fairret's loss on the positive rate."""

import numpy as np

from benchmarks import tasks
from benchmarks.measure import score_at_budget
from benchmarks.tradeoff import measured
from fairipm.penalty import kernel_penalty


def penalties():
    """Return each penalty of logits and groups, with the weights at which it is tried."""
    import torch
    from fairret.loss import NormLoss
    from fairret.statistic import PositiveRate

    loss = NormLoss(PositiveRate())

    def ours(logits, group):
        return kernel_penalty(logits.sigmoid(), group)

    def theirs(logits, group):
        if group.min() == group.max():  # It has no value for a batch of one group.
            return 0
        return loss(logits[:, None], torch.nn.functional.one_hot(group, 2).float())

    return {
        "`kernel_penalty`": (ours, [0.5, 1.5, 4, 10, 30]),
        "fairret's `NormLoss`": (theirs, [0.03, 0.07, 0.15, 0.3, 1]),
    }


def trained(train, penalty, weight, batch_size, n_epochs):
    import torch

    torch.manual_seed(0)
    X, y, group = torch.tensor(train.X).float(), torch.tensor(train.y), torch.tensor(train.group)
    layers = torch.nn.Linear(X.shape[1], 32), torch.nn.ReLU(), torch.nn.Linear(32, 1)
    network = torch.nn.Sequential(*layers, torch.nn.Flatten(0))
    optimizer = torch.optim.Adam(network.parameters(), 3e-3, fused=True)
    batches = [rows for _ in range(n_epochs) for rows in torch.randperm(len(y)).split(batch_size)]
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for rows in batches:
        logits = network(X[rows])
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, y[rows].float())
        optimizer.zero_grad()
        (loss + weight * penalty(logits, group[rows])).backward()
        optimizer.step()
        schedule.step()
    return lambda X: network(torch.tensor(X).float()).sigmoid().detach().numpy()


def run(output):
    if output.quick:
        return
    train, test = tasks.encode(*tasks.splits("adult")[0])
    rows = []
    for batch_size, n_epochs in (16, 3), (256, 15):
        for name, (penalty, weights) in penalties().items():
            scores = [trained(train, penalty, w, batch_size, n_epochs)(test.X) for w in weights]
            accuracy, gap, ks = np.array([measured(test, s, s > 0.5) for s in scores]).T
            row = {"Batch": batch_size, "Penalty": name}
            for column, unfairness in ("Accuracy at gap 0.05", gap), ("Accuracy at KS 0.05", ks):
                best = score_at_budget(unfairness, accuracy, 0.05)
                row[column] = (
                    f"misses ({unfairness.min():.3f})" if np.isnan(best) else f"{best:.3f}"
                )
            rows.append(row)
    output.table("batches", rows)
