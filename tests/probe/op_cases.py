"""Calls that would trip a kernel, and calls that only look as if they would."""

import torch
import torch.nn.functional as F
from torch import tensor, zeros

NAN = float("nan")
NAMES = {"torch": torch, "F": F, "tensor": tensor, "zeros": zeros, "NAN": NAN}

# expression: (family, op, argument, index, value, limit)
# fmt: off
BAD = {
    "F.cross_entropy(zeros(3, 7), tensor([1, 7, 9]))":
        ("class-target", "cross_entropy", "target", [1], 7, 7),
    "F.cross_entropy(zeros(2, 4, 3), tensor([[0, 0, 0], [0, 0, -2]]), reduction='none')":
        ("class-target", "cross_entropy", "target", [1, 2], -2, 4),
    "F.cross_entropy(zeros(2, 4), tensor([1, 156], dtype=torch.uint8))":
        ("class-target", "cross_entropy", "target", [1], 156, 4),
    "F.nll_loss(zeros(2, 4), tensor([9, -100]), ignore_index=9)":
        ("class-target", "nll_loss", "target", [1], -100, 4),
    "F.nll_loss(zeros(4), tensor(4))":
        ("class-target", "nll_loss", "target", [], 4, 4),
    "F.multi_margin_loss(zeros(1, 4), tensor([6]))":
        ("class-target", "multi_margin_loss", "target", [0], 6, 4),
    "F.multilabel_margin_loss(zeros(1, 2), tensor([[1, 2]]))":
        ("class-target", "multilabel_margin_loss", "target", [0, 1], 2, 2),
    "F.ctc_loss(zeros(6, 1, 4), tensor([[2, 4, 1]]), [6], [3])":
        ("class-target", "ctc_loss", "targets", [0, 1], 4, 4),
    "F.one_hot(tensor([[1, 2], [5, 0]]), 5)":
        ("gather-scatter", "one_hot", "tensor", [1, 0], 5, 5),
    "F.one_hot(tensor([4, -3]))":
        ("gather-scatter", "one_hot", "tensor", [1], -3, None),
    "F.binary_cross_entropy(tensor([0.1, 1.2]), zeros(2))":
        ("bce-input", "binary_cross_entropy", "input", [1], 1.2, None),
    "F.binary_cross_entropy(zeros(2), tensor([NAN, 1.0]))":
        ("bce-target", "binary_cross_entropy", "target", [0], "nan", None),
    "F.embedding(tensor([[1, 2], [3, 8]]), zeros(8, 2))":
        ("index-select", "embedding", "input", [1, 1], 8, 8),
    "F.embedding(tensor([-2]), zeros(8, 2), max_norm=2.0)":
        ("index-select", "embedding", "input", [0], -2, 8),
    "torch.nn.EmbeddingBag(8, 2)(tensor([[1, 2], [9, 3]]))":
        ("index-select", "embedding_bag", "input", [1, 0], 9, 8),
    "F.embedding_bag(tensor([1, 1, 1]), zeros(8, 2), tensor([0, 2, 1]), mode='max')":
        ("size-mismatch", "embedding_bag", "offsets", [2], 1, None),
    "zeros(2, 6).index_select(-1, tensor([-1]))":
        ("index-select", "index_select", "index", [0], -1, 6),
    "torch.index_select(zeros(6), 0, tensor([6]), out=zeros(1))":
        ("index-select", "index_select", "index", [0], 6, 6),
    "zeros(6).index_add_(0, tensor([7]), zeros(1))":
        ("index-select", "index_add_", "index", [0], 7, 6),
    "zeros(6).index_copy_(0, tensor([6]), zeros(1))":
        ("tensor-index", "index_copy_", "index", [0], 6, 6),
    "zeros(6).index_fill(0, tensor([-7]), 2)":
        ("tensor-index", "index_fill", "index", [0], -7, 6),
    "zeros(2, 6).gather(1, tensor([[5], [-1]]))":
        ("gather-scatter", "gather", "index", [1, 0], -1, 6),
    "zeros(6).scatter_(0, tensor([2, 6]), 1.0)":
        ("gather-scatter", "scatter_", "index", [1], 6, 6),
    "zeros(6).scatter_reduce(0, tensor([8]), zeros(1), 'sum')":
        ("gather-scatter", "scatter_reduce", "index", [0], 8, 6),
    "zeros(9, 2, 4)[:, :, [1, 4]]":
        ("tensor-index", "__getitem__", "indices", [1], 4, 4),
    "zeros(2, 2, 3)[torch.ones(2, 2, dtype=torch.bool), tensor([3])]":
        ("tensor-index", "__getitem__", "indices", [0], 3, 3),
    "zeros(6).__setitem__(tensor([-7]), 1)":
        ("tensor-index", "__setitem__", "indices", [0], -7, 6),
    "zeros(2, 2).take(tensor([4]))":
        ("tensor-index", "take", "index", [0], 4, 4),
    "F.max_unpool1d(zeros(1, 1, 2), tensor([[[1, 7]]]), 3)":
        ("tensor-index", "max_unpool2d", "indices", [0, 0, 1], 7, 6),
    "torch.multinomial(tensor([[1, 1], [1, float('inf')]]), 1)":
        ("probability", "multinomial", "input", [1, 1], "inf", None),
    "torch.multinomial(tensor([[1.0, 1], [0, 0]]), 4, True)":
        ("probability", "multinomial", "input", [1, 0], 0.0, None),
    "torch.bernoulli(tensor([0.2, 2.0]))":
        ("probability", "bernoulli", "input", [1], 2.0, None),
    "zeros(1).bernoulli_(tensor([-1.0]))":
        ("probability", "bernoulli_", "p", [0], -1.0, None),
    "torch.poisson(tensor([2.0, -2.0]))":
        ("probability", "poisson", "input", [1], -2.0, None),
    "torch.normal(0.0, tensor([NAN]))":
        ("probability", "normal", "std", [0], "nan", None),
    "zeros(2, 3).masked_scatter(tensor([True, False, True]), zeros(3))":
        ("size-mismatch", "masked_scatter", "mask", None, 4, None),
    "zeros(2).repeat_interleave(tensor([2, 3]), output_size=6)":
        ("size-mismatch", "repeat_interleave", "repeats", None, 5, None),
    "torch.segment_reduce(zeros(4), 'max', offsets=tensor([0, 3, 2, 4]))":
        ("size-mismatch", "segment_reduce", "offsets", [2], 2, None),
    "torch.sparse_csr_tensor([0, 1], [5], [1.0], (1, 4), check_invariants=True)":
        ("other-assert", "sparse_compressed_tensor", "col_indices", [0], 5, 4),
    "torch.sparse_csr_tensor([1, 2], [0, 1], [1.0, 1], (1, 4), check_invariants=True)":
        ("size-mismatch", "sparse_compressed_tensor", "crow_indices", [0], 1, None),
    "torch.sparse_csr_tensor([0, 1], [0, 1], [1.0, 1], (1, 4), check_invariants=True)":
        ("size-mismatch", "sparse_compressed_tensor", "crow_indices", [1], 1, None),
    "torch.sparse_csr_tensor([0, 1, 3], [3, 2, 2], [1.0, 1, 1], (2, 4), check_invariants=True)":
        ("other-assert", "sparse_compressed_tensor", "col_indices", [2], 2, None),
    "torch._assert_async(tensor(0), 'no boxes')":
        ("other-assert", "_assert_async", "tensor", [], 0, None),
}
# fmt: on

VALID = [
    "F.cross_entropy(zeros(2, 4), tensor([3, 200]), ignore_index=200)",
    "F.cross_entropy(zeros(2, 300), tensor([255, 44], dtype=torch.uint8))",
    "F.cross_entropy(zeros(1, 2), tensor([[7.0, -7.0]]))",
    "F.multilabel_margin_loss(zeros(1, 3), tensor([[1, -1, 0]]))",
    "F.ctc_loss(zeros(6, 1, 4), tensor([[2, 3, -100]]), [6], [2])",
    "F.ctc_loss(zeros(6, 2, 4), tensor([2, 3, 1]), tensor([6, 6]), tensor([2, 1]))",
    "F.one_hot(tensor([0, 40]))",
    "F.binary_cross_entropy(tensor([1.0, 0.0]), tensor([0.0, 0.3]))",
    "F.embedding(zeros(2, 0, dtype=torch.long), zeros(8, 2))",
    "F.embedding_bag(tensor([1, 1]), zeros(8, 2), tensor([0, 2, 2]), include_last_offset=True)",
    "torch.eye(4).to_sparse().index_select(1, tensor([-4]))",
    "torch.sparse_csr_tensor([0, 2, 2, 3], [1, 3, 0], [1.0, 1, 1], (3, 4), check_invariants=True)",
    "zeros(6)[tensor([-6, 5])]",
    "zeros(6, 6)[tensor([70]), zeros(0, dtype=torch.long)]",
    "zeros(6, 6)[zeros(6, dtype=torch.bool), tensor([70])]",
    "zeros(6).index_fill(0, tensor([-6]), 1)",
    "tensor(2.0).gather(0, tensor(0))",
    "zeros(6).put_(tensor([-6]), tensor([1.0]))",
    "torch.multinomial(tensor([0.0, 8.0]), 1)",
    "zeros(3).bernoulli_(0.5)",
    "torch.bernoulli(torch.full((2,), 9.0), 0.5)",
    "torch.normal(zeros(2), 1.0)",
    "zeros(2, 3).masked_scatter(tensor([True, False, True]), zeros(4))",
    "zeros(2).repeat_interleave(tensor([3]), output_size=6)",
    "F.embedding(tensor([99], device='meta'), zeros(8, 2, device='meta'))",
    "torch.vmap(lambda row, i: row.gather(0, i))(zeros(2, 3), tensor([[2], [0]]))",
    "torch.vmap(F.cross_entropy)(zeros(2, 3), tensor([2, 0]))",
    "torch.func.grad(lambda x: F.cross_entropy(x, tensor([2])))(zeros(1, 3))",
]


def outcome(api, expression):
    try:
        with api.guard():
            eval(expression, NAMES)
    except api.DeviceAssertError as error:
        fields = ("op", "argument", "index", "value", "limit")
        return (error.finding["family"], *(error.pinpoint[name] for name in fields))
    return None
