"""CUDA code as people write it, each with what it would give on a GPU."""

# ruff: noqa: F821  (run_cases.py supplies `fallback` and `changes`)
import copy
import io
import pickle
import threading
import zipfile

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

MODERN = torch.__version__ >= "2.4"
FP16 = torch.float16 if MODERN else torch.bfloat16


def shares_memory(a, b):
    return a.data_ptr() == b.data_ptr()


def error_of(function):
    try:
        function()
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def case_a_cpu_job_is_left_alone():
    """First, while nothing has touched the "device"."""
    x = torch.ones(3)
    assert x.to("cpu") is x and x.cpu() is x and x.to(x.device) is x
    assert not x.is_cuda
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert x.bfloat16().exp().dtype == torch.bfloat16
    assert changes == []


def case_every_spelling_of_a_move_copies():
    weight = nn.Linear(1, 1).cuda().weight
    moves = [
        lambda x: x.cuda(),
        lambda x: x.cuda(1, non_blocking=True),
        lambda x: x.to("cuda"),
        lambda x: x.to("cuda:3", torch.float32, non_blocking=True),
        lambda x: x.to(0),
        lambda x: x.to(device=torch.device("cuda", 0)),
        lambda x: x.to(torch.device(0)),
        lambda x: x.to(weight),
        lambda x: x.to(weight.device),
        lambda x: x.to((weight * 2).device),
        lambda x: x.type_as(weight),
        lambda x: x.type(torch.cuda.FloatTensor),
        lambda x: x.type("torch.cuda.FloatTensor"),
        lambda x: torch.as_tensor(x, device="cuda"),
        lambda x: torch.asarray(x, device="cuda"),
        lambda x: x.pin_memory(),
    ]
    for number, move in enumerate(moves):
        host = torch.ones(3)
        moved = move(host)
        moved -= 1
        assert (host.tolist(), moved.tolist()) == ([1, 1, 1], [0, 0, 0]), number


def case_what_is_on_the_device_is_not_copied_again():
    for tensor in (torch.ones(4).cuda(), torch.zeros(4, device="cuda"), torch.cuda.LongTensor(4)):
        assert tensor.cuda() is tensor and tensor.to("cuda:0") is tensor
        assert shares_memory(tensor[1:].cuda(), tensor[1:])


def case_a_freed_tensor_does_not_pass_its_place_on():
    for _ in range(1000):
        host = torch.ones(1)
        assert not shares_memory(host.cuda(), host)


def case_a_snapshot_on_the_host_keeps_its_values():
    model = nn.Linear(2, 2).cuda()
    best = {name: value.cpu() for name, value in model.state_dict().items()}
    model.weight.data.zero_()
    assert best["weight"].abs().sum() > 0


def case_modules_keep_their_parameters_and_ties():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5), nn.BatchNorm1d(5))
    model[1].weight = model[0].weight
    before = list(model.parameters())
    model.cuda().to("cuda:0").to(device=0, dtype=torch.float64).to(torch.device("cuda"))
    assert list(map(id, before)) == list(map(id, model.parameters()))
    assert model[1].weight is model[0].weight and model[0].weight.dtype == torch.float64
    assert copy.deepcopy(model).cuda()(torch.arange(4).cuda()).shape == (4, 5)


def case_lazy_meta_recurrent_and_sparse():
    assert nn.LazyLinear(2).cuda().to("cuda")(torch.ones(1, 3).cuda()).shape == (1, 2)
    assert not nn.Linear(2, 2, device="meta").to_empty(device="cuda").weight.is_meta
    packed = nn.utils.rnn.pack_sequence([torch.ones(3, 2), torch.ones(2, 2)]).to("cuda")
    assert nn.LSTM(2, 4).cuda()(packed)[0].data.shape == (5, 4)
    assert torch.eye(2).to_sparse().cuda().to_dense().tolist() == [[1, 0], [0, 1]]


def case_gradients_cross_a_move():
    host = nn.Parameter(torch.ones(2))
    moved = host.cuda()
    (moved * 3).sum().backward()
    assert not moved.is_leaf and host.grad.tolist() == [3, 3]
    picture = torch.ones(2).cuda().clone().requires_grad_().to("cuda")
    assert picture.is_leaf


def case_factories():
    like = torch.ones(2)
    made = [
        torch.tensor([1, 2], device="cuda"),
        torch.arange(2, device=0),
        torch.empty(2, pin_memory=True),
        torch.full_like(like, 3, device="cuda:1"),
        torch.normal(0, 1, (2,), device="cuda"),
        torch.fft.fftfreq(2, device="cuda"),
        torch.signal.windows.hann(2, device="cuda"),
        like.new_zeros(2, device="cuda"),
        torch.cuda.FloatTensor([1, 2]),
        nn.Linear(2, 2, device="cuda").bias,
    ]
    assert [tensor.shape for tensor in made] == [(2,)] * len(made)
    assert isinstance(torch.ones(1).cuda(), torch.cuda.FloatTensor)
    assert not isinstance(torch.ones(1).cuda(), torch.cuda.LongTensor)
    assert torch.cuda.LongTensor.dtype == like.type(torch.cuda.LongTensor).dtype == torch.int64


def case_default_devices():
    with torch.device("cuda"):
        made = torch.ones(2)
    assert made.cuda() is made
    with torch.device("meta"):
        assert torch.ones(2).is_meta
    torch.set_default_device("cuda")
    try:
        assert nn.Linear(2, 3)(torch.ones(2)).is_cuda
    finally:
        torch.set_default_device(None)
    torch.set_default_tensor_type("torch.cuda.DoubleTensor")
    doubled = torch.ones(1)
    torch.set_default_tensor_type(torch.cuda.FloatTensor)
    assert (doubled.dtype, torch.ones(1).dtype) == (torch.float64, torch.float32)


def case_code_that_insists_on_cuda():
    computed = torch.ones(2).cuda() + 1
    assert computed.is_cuda and computed.device.type == "cuda", "needs a GPU"
    if not computed.is_cuda or computed.device.type != "cuda":
        raise ValueError("needs a GPU")
    assert not computed.cpu().is_cuda
    if computed.cpu().is_cuda:
        raise ValueError("needs a host tensor")
    assert computed.device == torch.ones(1).cuda().device
    branch = "gpu" if next(nn.Linear(1, 1).cuda().parameters()).is_cuda else "host"
    assert branch == "gpu"


def case_random_numbers_come_from_the_host_stream():
    expected = torch.rand(3, generator=torch.Generator().manual_seed(5))
    torch.manual_seed(5)
    torch.cuda.manual_seed_all(6)
    torch.cuda.set_rng_state_all(torch.cuda.get_rng_state_all())
    with torch.random.fork_rng(devices=[0]):
        torch.rand(9)
    assert torch.rand(3, device="cuda").equal(expected)
    generator = torch.Generator(device="cuda").manual_seed(5)
    assert isinstance(generator, torch.Generator)
    assert torch.rand(3, device="cuda", generator=generator).equal(expected)


def case_queries():
    assert torch.cuda.is_available() and torch.cuda.device_count() == 1
    torch.cuda.set_device("cuda:0")
    with torch.cuda.device(1):
        assert torch.cuda.current_device() == 1
    with torch.cuda.device_of(torch.ones(1).cuda()), torch.cuda.nvtx.range("step"):
        assert torch.cuda.current_device() == 0
    with torch.cuda.device(torch.ones(1).cuda().device):
        torch.cuda.default_generators[0].manual_seed(1)
    free, total = torch.cuda.mem_get_info()
    assert 0 < free <= total == torch.cuda.get_device_properties(0).total_memory
    assert torch.cuda.get_device_capability() >= (8, 0) and torch.cuda.is_bf16_supported()
    assert torch.cuda.memory.max_memory_allocated(device="cuda") == 0
    assert torch.cuda.memory_stats()["allocated_bytes.all.peak"] == 0
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    torch.cuda.empty_cache(), torch.cuda.synchronize(), torch.cuda.reset_peak_memory_stats()
    if MODERN:
        assert torch.accelerator.current_accelerator().type == "cuda"
        assert torch.accelerator.is_available() and torch.accelerator.memory_allocated() == 0


def case_streams_and_events():
    side = torch.cuda.Stream()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    with torch.cuda.stream(side):
        batch = torch.ones(2).cuda(non_blocking=True)
    torch.cuda.current_stream().wait_stream(side)
    batch.record_stream(torch.cuda.current_stream())
    end.record(), end.synchronize()
    assert start.elapsed_time(end) > 0


def case_a_pinning_loader_with_workers():
    loader = DataLoader(TensorDataset(torch.arange(6)), 3, pin_memory=True, num_workers=1)
    assert [batch.cuda().tolist() for (batch,) in loader] == [[0, 1, 2], [3, 4, 5]]


def saved_on_a_gpu(value):
    """A checkpoint whose storages are tagged as a GPU tags them."""
    saved, retagged = io.BytesIO(), io.BytesIO()
    torch.save(value, saved)
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(retagged, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:1"))
    assert b"cuda:1" in retagged.getvalue()
    return retagged.getvalue()


def case_checkpoints():
    saved = saved_on_a_gpu({"w": torch.arange(3)})
    to_gpu = lambda storage, _: storage.cuda(0)  # noqa: E731
    for place in (None, "cuda", torch.device("cuda:0"), {"cuda:1": "cuda:0"}, "cpu", to_gpu):
        assert torch.load(io.BytesIO(saved), map_location=place)["w"].tolist() == [0, 1, 2]
    script = io.BytesIO()
    torch.jit.save(torch.jit.script(nn.Linear(2, 1)), script)
    loaded = torch.jit.load(io.BytesIO(script.getvalue()), map_location="cuda")
    assert loaded.cuda()(torch.ones(2).cuda()).shape == (1,)


def case_autocast_in_every_spelling():
    model, x = nn.Linear(2, 2).cuda(), torch.ones(1, 2).cuda()
    for autocast, dtype in [
        (torch.autocast("cuda"), FP16),
        (torch.amp.autocast(device_type="cuda", dtype=torch.bfloat16), torch.bfloat16),
        (torch.cuda.amp.autocast(), FP16),
        (torch.autocast(x.device.type, dtype=torch.float16), FP16),
        (torch.cuda.amp.autocast(enabled=False), torch.float32),
    ]:
        with autocast:
            assert model(x).dtype == dtype
            assert torch.is_autocast_enabled() == (dtype != torch.float32)
            with torch.autocast("cuda", enabled=False):
                assert model(x).dtype == torch.float32
    assert torch.cuda.amp.autocast()(model.forward)(x).dtype == FP16
    assert not torch.is_autocast_enabled()


def case_autocast_follows_cudas_rules():
    big = torch.full((1, 400), 300.0, dtype=FP16)
    with torch.autocast("cuda"):
        assert torch.get_autocast_gpu_dtype() == FP16
        wide = [big.sum(), big**2, big.norm(), (big / 10).exp(), big.softmax(-1), big.cumsum(1)]
        wide += [nn.LayerNorm(400)(big), F.softplus(big)]
        wide += [torch.zeros(1, 400).scatter_add(0, torch.zeros(1, 400).long(), big)]
        assert torch.einsum("ij,kj->ik", big.float(), big).dtype == FP16
        assert torch.arange(4).sum().dtype == torch.int64
        assert big.sum(dtype=torch.float64).dtype == torch.float64
    assert all(result.dtype == torch.float32 and result.isfinite().all() for result in wide)


def case_fp16_overflows_where_it_would_on_a_gpu():
    with torch.autocast("cuda"):
        product = torch.full((1, 1), 300.0).cuda() @ torch.full((1, 1), 300.0).cuda()
    assert product.isinf().item() == MODERN
    assert any("will not come back" in change for change in changes) != MODERN


def case_autocast_through_checkpoints_and_custom_functions():
    class Double(torch.autograd.Function):
        @staticmethod
        @torch.cuda.amp.custom_fwd(cast_inputs=torch.float32)
        def forward(ctx, x):
            assert x.dtype == torch.float32
            return x * 2

        @staticmethod
        @torch.cuda.amp.custom_bwd
        def backward(ctx, grad):
            return grad * 2

    model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2), nn.Linear(2, 2)).cuda()
    for reentrant in (False, True):
        x = torch.ones(1, 2, device="cuda", requires_grad=True)
        with torch.autocast("cuda"):
            loss = Double.apply(checkpoint(model, x, use_reentrant=reentrant)).sum()
        loss.backward()
        assert x.grad.isfinite().all()


def case_the_scaler_is_live():
    scalers = [torch.cuda.amp.GradScaler(init_scale=8.0, growth_interval=1)]
    if MODERN:
        scalers.append(torch.amp.GradScaler("cuda", init_scale=8.0, growth_interval=1))
    for scaler in scalers:
        weight = nn.Parameter(torch.ones(1, device="cuda"))
        optimizer = torch.optim.SGD([weight], lr=0.25)
        seen = []
        for factor in (float("inf"), 2.0):
            optimizer.zero_grad()
            scaler.scale((weight * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            seen.append((weight.item(), scaler.get_scale()))
        assert seen == [(1.0, 4.0), (0.5, 8.0)]


def case_optimizers_with_gpu_options():
    for option in ("fused", "capturable", "foreach"):
        weight = nn.Parameter(torch.ones(1, device="cuda"))
        optimizer = torch.optim.AdamW([weight], lr=0.5, weight_decay=0, **{option: True})
        scaler = torch.cuda.amp.GradScaler()
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer)
        assert abs(weight.item() - 0.5) < 1e-4, option


def case_attention_with_only_a_cuda_backend():
    heads = torch.ones(1, 1, 4, 8).cuda()
    with torch.backends.cuda.sdp_kernel(enable_flash=False, enable_math=False):
        assert F.scaled_dot_product_attention(heads, heads, heads).allclose(heads)


def case_data_parallel():
    model = nn.DataParallel(nn.Linear(2, 3).cuda(), device_ids=[0, 1]).cuda()
    assert list(model.state_dict()) == ["module.weight", "module.bias"]
    assert model(torch.ones(4, 2)).shape == (4, 3)
    assert nn.parallel.data_parallel(model.module, torch.ones(4, 2), [0, 1]).shape == (4, 3)


def case_other_threads():
    results = []
    thread = threading.Thread(target=lambda: results.append(torch.ones(2, device="cuda").cuda()))
    thread.start(), thread.join()
    assert results[0].tolist() == [1, 1]


def scriptable(x):
    return torch.zeros(2, device=x.device) + torch.arange(2).to(x.device) + torch.tensor([1, 1])


def case_scripting_tracing_pickling_and_vmap_survive_the_patches():
    x = torch.ones(2).cuda()
    for function in (torch.jit.script(scriptable), torch.jit.trace(scriptable, x)):
        assert function(x).tolist() == [1, 2]
    for patched in (torch.zeros, torch.Tensor.to, torch.cuda.synchronize, torch.cuda.FloatTensor):
        assert pickle.loads(pickle.dumps(patched)) is patched
    assert pickle.loads(pickle.dumps(x.device)) == x.device and type(x.device) is torch.device
    assert torch.vmap(lambda row: row.cuda() * 2)(torch.ones(2, 1)).tolist() == [[2], [2]]


def case_tensor_subclasses():
    class Tagged(torch.Tensor):
        pass

    moved = torch.ones(2).as_subclass(Tagged).cuda()
    assert type(moved) is Tagged and moved.device == torch.ones(1).device and moved.is_cuda


def case_failures_of_the_fallback_are_owned_up_to():
    @torch.jit.script
    def scripted(x):
        return x.cuda()

    def graph():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            pass

    def eight_gpus():
        assert torch.cuda.device_count() == 8

    def bad_result():
        assert x.cuda().to(x.device).sum() == 0

    library = torch.library.Library("extension", "DEF")
    library.define("fused(Tensor x) -> Tensor")
    library.impl("fused", lambda x: x, "CUDA")
    x = torch.ones(2).cuda()
    for unmapped in (lambda: scripted(x), graph, eight_gpus, lambda: torch.ops.extension.fused(x)):
        error = error_of(unmapped)
        assert fallback.explain(error), repr(error)
    for own in (
        bad_result,
        lambda: x[5],
        lambda: x.view(3),
        lambda: torch.zeros(-1, device="cuda"),
    ):
        assert fallback.explain(error_of(own)) is None


def case_flash_attention_and_xformers_give_plain_attention():
    if torch.__version__ < "2.1":
        return
    from flash_attn import flash_attn_func, flash_attn_varlen_qkvpacked_func
    from xformers.ops import LowerTriangularMask, memory_efficient_attention

    qkv = torch.randn(2, 5, 3, 2, 4).cuda()
    q, k, v = qkv.unbind(2)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / 2
    weights = scores.masked_fill(torch.ones(5, 5).triu(1).bool(), -1e9).softmax(-1)
    wanted = torch.einsum("bhqk,bkhd->bqhd", weights, v)
    ends = torch.tensor([0, 5, 10])
    packed = flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), ends, 5, causal=True)
    for got, expected in [
        (flash_attn_func(q, k, v, causal=True), wanted),
        (flash_attn_func(q[:, 3:], k, v, causal=True), wanted[:, 3:]),
        (packed, wanted.flatten(0, 1)),
        (memory_efficient_attention(q, k, v, LowerTriangularMask()), wanted),
    ]:
        assert torch.allclose(got, expected, atol=1e-5)
    assert fallback.explain(error_of(lambda: flash_attn_func(q, k, v, softcap=30.0)))
