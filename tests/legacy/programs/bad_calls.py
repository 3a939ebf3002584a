"""Makes one bad call after another, and prints each one's pinpoint as JSON."""

import json

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import nll_loss
from torch.utils.data import DataLoader, TensorDataset

ids = torch.tensor([[0, 1, 2], [3, 9, -1]]).cuda()
row, table = ids[1].to("cuda:0"), torch.zeros(5, 5, device="cuda")
chances = torch.tensor([0.5, float("nan"), 2.0]).to(device=0)


def dataset():
    labels = torch.arange(24) % 5
    labels[13] = 7
    return TensorDataset(torch.rand(24, 5), labels)


def shuffled_with_workers():
    order = [*range(23, -1, -1)]
    for scores, labels in DataLoader(dataset(), 4, sampler=order, num_workers=2, pin_memory=True):
        F.cross_entropy(scores.cuda(), labels.cuda())


def prefetched():
    def ahead(loader):
        waiting = None
        for batch in loader:
            yield from [waiting] if waiting else []
            waiting = batch

    for scores, labels in ahead(DataLoader(dataset(), 4)):
        F.cross_entropy(scores.cuda(), labels.cuda() + (labels == 7))


def changed_in_place():
    for scores, labels in DataLoader(dataset(), 4):
        labels -= 1
        F.cross_entropy(scores.cuda(), labels.cuda())


def reordered_by_collate():
    def collate(samples):
        return [torch.stack(column[::-1]) for column in zip(*samples)]

    for scores, labels in DataLoader(dataset(), 4, collate_fn=collate):
        F.cross_entropy(scores.cuda(), labels.cuda())


def after_the_loop():
    for scores, _ in DataLoader(dataset(), 4):
        scores.cuda()
    F.cross_entropy(table[:3], row)


def in_a_model():
    model = nn.DataParallel(nn.Sequential(nn.Identity(), nn.Sequential(nn.Embedding(5, 2))))
    model.cuda()(ids)


def after_two_steps_of_a_gan():
    optimizers = [torch.optim.Adam(nn.Linear(1, 1).cuda().parameters()) for _ in range(2)]
    for optimizer in optimizers * 2:
        optimizer.step()
    F.cross_entropy(table[:3], row)


CALLS = {
    "cross_entropy": lambda: nn.CrossEntropyLoss()(table[:3], row),
    "ignored": lambda: F.cross_entropy(table[:3], row, ignore_index=9),
    "sequence": lambda: nll_loss(torch.zeros(2, 5, 3).cuda(), ids),
    "image": lambda: F.cross_entropy(torch.zeros(1, 5, 2, 3).cuda(), ids[None].cuda()),
    "margin": lambda: F.multi_margin_loss(table[:3], row),
    "bce": lambda: nn.BCELoss()(chances, torch.ones(3).cuda()),
    "embedding": lambda: F.embedding(ids, table),
    "renormed": lambda: F.embedding(ids, table, max_norm=1.0),
    "bag": lambda: F.embedding_bag(row, table, torch.tensor([0]).cuda()),
    "bag_offsets": lambda: F.embedding_bag(ids[0], table, torch.tensor([0, 2, 1]).cuda()),
    "unsized_one_hot": lambda: F.one_hot(row),
    "one_hot": lambda: F.one_hot(ids, num_classes=5),
    "gather": lambda: torch.gather(input=table, dim=1, index=ids),
    "gather_method": lambda: table.gather(-1, ids),
    "scatter_": lambda: table.scatter_(1, ids, 1.0),
    "scatter_add": lambda: table.scatter_add(1, ids, table),
    "index_select": lambda: table.index_select(0, row),
    "on_the_host": lambda: torch.index_select(torch.zeros(5), 0, torch.tensor([3, 9, -1])),
}
LOOPS = [shuffled_with_workers, prefetched, changed_in_place, reordered_by_collate, after_the_loop]
CALLS.update({call.__name__: call for call in [*LOOPS, in_a_model, after_two_steps_of_a_gan]})

found = {}
for name, call in CALLS.items():
    try:
        call()
    except RuntimeError as error:
        found[name] = getattr(error, "pinpoint", None) or repr(error)
print(json.dumps(found))
