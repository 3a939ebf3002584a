"""Small Triton kernels, healthy and faulty, and the launches that the tests judge.

Each function in CASES makes one launch. A healthy one gives its result and torch's.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.libdevice import tanh

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


@triton.jit
def put(pointer, values, mask):
    tl.store(pointer, values, mask=mask)  # helper


@triton.jit
def lookup(ids, table, out, stride, width, MASKED: tl.constexpr = True):
    token, columns = tl.program_id(0), tl.arange(0, 8)
    row = tl.load(ids + token)
    used = (columns < width) & (row != -1)
    values = tl.load(table + row * stride + columns, mask=used if MASKED else None)  # lookup
    put(out + token * width + columns, values, columns < width)


@triton.jit
def lookup_block(ids, step, table, out):
    tokens, columns = tl.arange(0, 4), tl.arange(0, 2)
    rows = tl.load(ids + tokens * step)
    values = tl.load(table + rows[:, None] * 2 + columns[None, :])
    tl.store(out + tokens[:, None] * 2 + columns[None, :], values)


@triton.jit
def count_pairs(rows, columns, counts, width):
    at = tl.arange(0, 4)
    tl.atomic_add(counts + tl.load(rows + at) * width + tl.load(columns + at), 1)


@triton.jit
def checked_copy(ids, out, limit):
    value = tl.load(ids + tl.program_id(0))
    tl.device_assert(value < limit, "too large")
    tl.store(out + tl.program_id(0), value)


@triton.jit
def mark_rows(out, stride, WIDE: tl.constexpr):
    row = tl.program_id(0)
    if WIDE:
        row = row.to(tl.int64)
    offset = row * stride  # overflow
    tl.store(out + offset, 1)


@triton.jit
def neighbours(x, y, out):
    at = tl.arange(0, 4)
    tl.store(out + at, tl.load(tl.where(at < 2, x + at - 1, y + at + 1)))


@triton.jit
def through_addresses(addresses, out):
    pointer = tl.load(addresses).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.arange(0, 4), tl.load(pointer + tl.arange(0, 4)))


@triton.jit
def through_a_descriptor(x, out, rows):
    block = tl.make_tensor_descriptor(x, [rows, 4], [4, 1], [4, 4]).load([0, 0])
    tl.store(out + tl.arange(0, 4), tl.sum(block, 0))


@triton.autotune([triton.Config({"N": 16}), triton.Config({"N": 16}, num_warps=2)], key=[])
@triton.heuristics({"HALF": lambda args: args["x"].dtype is torch.bfloat16})
@triton.jit
def squash(x, out, scale, N: tl.constexpr, HALF: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    values = tl.load(x + at)
    product = tl.dot(values + values, values) * scale.to(tl.float32)
    tl.store(out + at, tanh(product) + values.sum(1)[:, None])


@triton.jit
def bin_values(x, counts):
    tl.atomic_add(counts + (tl.load(x + tl.arange(0, 4)) * 0.5 - 1).to(tl.int32), 1)


@triton.jit
def with_assembly(out):
    tl.store(out, tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], tl.int32, True, 1))


def look_up(ids, table, rows=None, **options):
    ids, width = torch.as_tensor(ids), table.size(1)
    out = torch.empty(rows or ids.numel(), width)
    lookup[(ids.numel(),)](ids, table, out, table.stride(0), width, **options)
    return out


@case
def masked_lanes():
    table = torch.rand(5, 3)
    return look_up([4, -1], table), torch.stack([table[4], torch.zeros(3)])


@case
def strided_view():
    table = torch.rand(10, 7)[1::2, 2:5]
    return look_up(torch.tensor([99, 4, 0])[1:], table), table[[4, 0]]


@case
def beyond_a_view():
    x, y, out = torch.rand(4), torch.rand(5), torch.empty(4)
    neighbours[(1,)](x[1:2], y[:1], out)
    return out, torch.cat([x[:2], y[3:]])


@case
def table_of_pointers():
    x, out = torch.rand(4), torch.empty(4)
    through_addresses[(1,)](torch.tensor([x.data_ptr()]), out)
    return out, x


@case
def padded_descriptor():
    x, out = torch.rand(3, 4), torch.empty(4)
    through_a_descriptor[(1,)](x, out, 3)
    return out, x.sum(0)


@case
def assert_left_out():
    ids, out = torch.tensor([1, 9]), torch.empty(2, dtype=torch.int64)
    checked_copy[(2,)](ids, out, 5)
    return out, ids


@case
def tuned_bfloat16():
    x = torch.randn(16, 16).bfloat16()
    out = torch.empty_like(x)
    squash[lambda meta: (triton.cdiv(16, meta["N"]),)](x, out, 0.1)
    wide = x.float()
    return out, ((2 * wide @ wide * 0.1).tanh() + x.sum(1, keepdim=True)).bfloat16()


@torch.library.triton_op("cases::look_up", mutates_args=())
def look_up_op(ids: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    out = table.new_empty(len(ids), 3)
    torch.library.wrap_triton(lookup)[(len(ids),)](ids, table, out, 3, 3)
    return out


@case
def as_an_op():
    table = torch.rand(5, 3)
    return look_up_op(torch.tensor([2, 4]), table), table[[2, 4]]


def mark_far_rows(wide):
    out = torch.empty(2**31 + 1, dtype=torch.int8)  # only three of its pages are touched
    mark_rows[(3,)](out, 2**30, wide)
    return out[:: 2**30].clone(), torch.ones(3, dtype=torch.int8)


@case
def wide_offsets():
    return mark_far_rows(wide=True)


@case
def loops_in_a_closure():
    twice = tl.constexpr(2)

    @triton.jit
    def count(out, size):
        for outer in range(size):
            for inner in tl.range(0, twice, num_stages=2):
                tl.store(out + outer * twice + inner, outer.to(tl.int64) - inner.to(tl.int64))

    out = torch.empty(3, 2, dtype=torch.int64)
    count[(1,)](out, 3)
    return out, torch.arange(3)[:, None] - torch.arange(2)


@case
def narrow_offsets():
    mark_far_rows(wide=False)


@case
def bad_rows():
    look_up([[0, 5], [1, -7]], torch.rand(5, 3))


@case
def bad_row_in_an_op():
    look_up_op(torch.tensor([2, 5]), torch.rand(5, 3))


@case
def bad_row_in_a_block():
    ids = torch.tensor([[50, 0], [50, 1], [50, 6], [50, 2]])[:, 1]
    lookup_block[(1,)](ids, 2, torch.rand(3, 2), torch.empty(4, 2))


@case
def missing_mask():
    look_up([4], torch.rand(5, 3), MASKED=False)


@case
def short_output():
    look_up([0, 1], torch.rand(5, 3), rows=1)


@case
def bad_one_of_two():
    rows, columns = torch.tensor([0, 1, 70, 2]), torch.tensor([0, 1, 2, 1])
    count_pairs[(1,)](rows, columns, torch.zeros(3, 3, dtype=torch.int32), 3)


@case
def unclear_which_of_two():
    rows, columns = torch.tensor([0, 1, 3, 2]), torch.tensor([0, 1, 2, 1])
    count_pairs[(1,)](rows, columns, torch.zeros(3, 3, dtype=torch.int32), 3)


@case
def overstated_descriptor():
    through_a_descriptor[(1,)](torch.rand(3, 4), torch.empty(4), 4)


@case
def failed_assert():
    checked_copy[(3,)](torch.tensor([1, 9, 2]), torch.empty(3, dtype=torch.int64), 5, debug=True)


@case
def assembly():
    with_assembly[(1,)](torch.empty(1, dtype=torch.int32))
