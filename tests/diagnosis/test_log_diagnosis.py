import shlex

import pytest

from cudatriage import triage
from tests.logs.crashes import (
    ASSERT_ERROR,
    BACKWARD,
    CRASH,
    HINT,
    NOTICE,
    TIMEOUT,
    TORCH,
    assertion,
    flood,
    prefixed,
    read_files,
    traceback,
)
from tests.support import ROOT

BCE = assertion(condition="input_val >= zero && input_val <= one", kernel="Loss.cu:94: operator()")
LOOKUP = assertion(condition="srcIndex < srcSelectDimSize", kernel="Indexing.cu:9: indexSelect")
INDEXING = assertion(
    condition='-sizes[i] <= index && index < sizes[i] && "index out of bounds"',
    kernel="IndexKernel.cu:93: operator()",
)
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"
BAD_INDEX = "RuntimeError: index 9 is out of bounds for dimension 0 with size 4\n"
CUBLAS = (
    "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`\n"
)
BLOCKING = "$ CUDA_LAUNCH_BLOCKING=1 \\\npython train.py\n"
# name: family, likeliest cause, whether the traceback misleads
SAMPLES = {
    "assert-unknown": ("assert-unknown", "index-logic", True),
    "bce-input": ("bce-input", "non-finite", True),
    "bce-target": ("bce-target", "label-range", True),
    "class-target": ("class-target", "label-range", True),
    "class-target-thc": ("class-target", "label-range", True),
    "class-target-unreduced": ("class-target", "label-range", True),
    "collective-timeout": ("collective-timeout", "index-logic", None),
    "compiled-index": ("compiled-index", "sequence-too-long", True),
    "four-ranks": ("class-target", "label-range", True),
    "gather-scatter": ("gather-scatter", "label-range", False),
    "gather-scatter-thc": ("gather-scatter", "label-range", True),
    "healthy": (None, None, None),
    "illegal-access": ("illegal-access", "environment", True),
    "index-select": ("index-select", "sequence-too-long", True),
    "index-select-thc": ("index-select", "vocab-mismatch", True),
    "other-assert": ("other-assert", None, True),
    "other-cuda-error": ("other-cuda-error", "environment", False),
    "out-of-memory": ("out-of-memory", "resources", False),
    "probability": ("probability", "non-finite", True),
    "segfault": ("segfault", "non-finite", None),
    "size-mismatch": ("size-mismatch", "index-logic", True),
    "tensor-index": ("tensor-index", "bad-data", False),
    "vectorized-gather": ("gather-scatter", "vocab-mismatch", True),
}


def roles(report):
    return [(event.signature, event.role) for event in report.events]


def compiled(bound):
    return assertion(
        condition=f"index out of bounds: 0 <= tmp4 < {bound}", kernel="unknown:0: unknown"
    )


@pytest.mark.parametrize("path", sorted(ROOT.glob("sample_logs/*.log")), ids=lambda path: path.stem)
def test_each_sample_log(path):
    report = triage(path)
    family = next((event.family for event in report.events), None)
    cause = next((cause.id for event in report.events[:1] for cause in event.causes), None)
    assert (family, cause, report.traceback.misleading) == SAMPLES[
        path.stem.removeprefix("synthetic-")
    ]
    assert path.read_text().startswith("# Synthetic")


@pytest.mark.parametrize(
    "text",
    [
        "I keep getting RuntimeError: CUDA error: device-side assert triggered in my loop.",
        "## RuntimeError: CUDA error: device-side assert triggered",
        "A `Segmentation fault` usually means a bad build.",
        "If you see Assertion `t >= 0 && t < n_classes` failed, check your labels.",
        "python: malloc.c:2401: sysmalloc: Assertion `old_top == initial_top' failed.",
        "Our nightly run sometimes ends on `CUDA error: device-side assert triggered` at dawn.",
        'The second attempt then printed "CUDA out of memory" twice.',
        "It stops with CUDA error: device-side assert triggered whenever I add a GPU.",
        'raise RuntimeError("CUDA error: device-side assert triggered")',
        "init.py:9: UserWarning: CUDA initialization: Error 101: invalid device ordinal",
        "Assertion `queue is empty` failed.",
        "kernels.cu:14: warning: unused variable",
        "except torch.cuda.OutOfMemoryError:\n    retry()",
        HINT,
        traceback("rows[9]", "IndexError: list index out of range\n"),
        traceback("assert ready", "AssertionError: the check failed.\n"),
        "E0312 14:20:09 4 api.py:8] failed (exitcode: 1) local_rank: 0 (pid: 77)",
    ],
)
def test_no_event_for_prose_ordinary_errors_or_host_asserts(text):
    assert triage(text).events == ()


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("", "The input is empty"),
        ("step 1 loss=0.5\n", "No crash was found in this log"),
        ("step 1 loss=0.5\nKilled\n", "The job ended early"),
        ("Why do I get CUDA error: device-side assert triggered?", "mentions an error"),
        (traceback("row['x']", "KeyError: 'x'\n"), "Python error: KeyError: 'x'"),
    ],
)
def test_the_verdict_without_a_crash_says_what_there_was(text, verdict):
    assert verdict in triage(text).verdict


@pytest.mark.parametrize(
    ("text", "family"),
    [
        ("RuntimeError: CUDA error: device-side assert tr", "assert-unknown"),
        ("运行时错误：CUDA 错误：设备端断言已触发", "assert-unknown"),
        (f"WARNING batch 3 will be skipped. {ASSERT_ERROR[14:]}", "assert-unknown"),
        ('the worker stopped with error "device-side assert triggered"', "assert-unknown"),
        ("RuntimeError: CUDA error: an illegal memory ac", "illegal-access"),
        ("RuntimeError: Triton Error [CUDA]: out of memory", "out-of-memory"),
        ("conv.h 40 cuda failed with code 2 out of memory", "out-of-memory"),
        ("CUDA error (attention.h:12): invalid argument", "other-cuda-error"),
        ("cuda runtime error (38) : no CUDA-capable device is detected", "other-cuda-error"),
        ("CalledProcessError: Command my job died with <Signals.SIGSEGV: 11>.", "segfault"),
        ("trainer-1 exited with code 139", "segfault"),
        ("OpType=BROADCAST) ran for 600009 milliseconds before timing out.", "collective-timeout"),
        ("request 4 failed: probability tensor contains either inf, nan", "probability"),
        ("`RuntimeError: Class values must be smaller than num_classes.`", "gather-scatter"),
        (traceback("kept = scores[0][order]", BAD_INDEX), "tensor-index"),
        (traceback("kept = scores.gather(0, order)[0]", BAD_INDEX), "gather-scatter"),
        (traceback("kept = pick(scores, order)", BAD_INDEX), "gather-scatter"),
    ],
)
def test_an_error_counts_however_it_is_cut_or_worded(text, family):
    assert [event.family for event in triage(text).events] == [family]


def test_an_error_after_a_sentence_still_counts():
    assert roles(triage(f"When I train I get this: {ASSERT_ERROR}")) == [("unnamed-assert", "root")]
    assert triage(f"so we got {ASSERT_ERROR}{NOTICE}").events[0].family == "assert-unknown"


@pytest.mark.parametrize(
    ("text", "cause", "quoted"),
    [
        ("step 8 loss=0.4\nstep 9 loss=nan\n" + BCE, "non-finite", "from 0.4 to nan at step 9"),
        ("step 0\n" + BCE, "missing-activation", "step 0"),
        (
            "step 8 loss=0.4\nstep 9 loss=0.4\nstep 10 loss=9e9\nSegmentation fault\n",
            "non-finite",
            "9e+09",
        ),
        ("Your compiler may be ABI-incompatible\nSegmentation fault\n", "environment", "ABI-inc"),
        (LOOKUP + traceback("x = self.wpe(steps)"), "sequence-too-long", "self.wpe(steps)"),
        (LOOKUP + traceback("x = self.embed_tokens(ids)"), "vocab-mismatch", "embed_tokens"),
        (flood(2) + traceback("loss = f(x, labels - 1)"), "label-range", "labels - 1"),
        (compiled(32000), "vocab-mismatch", "32000"),
        (compiled(8192), "sequence-too-long", "8192"),
        (compiled("1 + ks0"), "index-logic", "ks0"),
        (
            "IndexError: index -9223372036854775808 is out of bounds for dimension 0 with size 5",
            "non-finite",
            "-922",
        ),
    ],
)
def test_evidence_decides_the_cause_and_is_quoted(text, cause, quoted):
    best = triage(text).events[0].causes[0]
    assert best.id == cause
    assert quoted in best.evidence[0]


def test_the_verdict_names_a_cause_only_where_the_log_supports_it():
    assert "suggests" not in triage(BCE).verdict
    assert triage(BCE).events[0].causes[0].evidence == ()
    assert "suggests that the model's output became NaN" in triage("loss: nan\n" + BCE).verdict


@pytest.mark.parametrize(
    ("lines", "name", "points"),
    [
        (
            "{'loss': 2.5, 'grad_norm': 1.5, 'epoch': 0.1}\n{'loss': '2.2', 'grad_norm': inf}",
            "grad_norm",
            [(0, 1.5), (1, "inf")],
        ),
        (
            "Epoch 2:  5%|▌  | 5/100 [00:01<00:19, 5it/s, v_num=1, train_loss=0.5]",
            "loss",
            [(205, 0.5)],
        ),
        (
            "Epoch(train) [1][ 50/200]  lr: 1.0e-02  eta: 1:02:03  loss: 1.5  loss_cls: 0.5",
            "loss_cls",
            [(250, 0.5)],
        ),
        (
            "Iter(train) [ 50/8000]  loss: 1.5\nIter(train) [100/8000]  loss: 1.25",
            "loss",
            [(50, 1.5), (100, 1.25)],
        ),
        (
            "Epoch GPU_mem box_loss cls_loss Instances Size\n"
            " 2/90 4.1G 0.5 nan 25 640: 5%| | 7/99 [",
            "cls_loss",
            [(205, "nan")],
        ),
        (
            "Epoch[0] Batch [20] Speed: 9.4 samples/sec Train-cross-entropy=0.75",
            "train-cross-entropy",
            [(20, 0.75)],
        ),
        (
            "iteration 40/ 900 | lm loss: 2.5E+00 | loss scale: 4096.0 | grad norm: 0.5 |",
            "loss_scale",
            [(40, 4096)],
        ),
    ],
    ids=[
        "trainer",
        "lightning",
        "mmengine-epochs",
        "mmengine-iterations",
        "yolo",
        "mxnet",
        "megatron",
    ],
)
def test_each_trainers_metrics(lines, name, points):
    assert {series.name: list(series.points) for series in triage(lines).metrics}[name] == points


def test_an_early_overflow_that_recovered_is_not_divergence():
    norms = ["inf", "inf", *["1.0"] * 9]
    report = triage("".join(f"step {n} grad_norm={norm}\n" for n, norm in enumerate(norms)) + BCE)
    assert report.metrics[0].diverged_at is None
    assert "suggests" not in report.verdict


def test_a_collapsing_loss_scale_is_divergence():
    scales = "".join(
        f"Gradient overflow. Reducing loss scale to {2 ** (16 - n)}\n" for n in range(14)
    )
    assert "loss_scale went from 128 to 64" in triage(scales + BCE).events[0].causes[0].evidence[0]


@pytest.mark.parametrize(
    ("text", "misleading"),
    [
        (flood(2) + traceback(below=BACKWARD), True),
        (flood(2) + traceback("total += loss.item()"), True),
        (flood(2) + traceback("x = torch.relu(x)"), True),
        (flood(2) + traceback("return torch._C._nn.cross_entropy_loss(x, y)"), False),
        (flood(2) + traceback("x = model(x.to(device))", error=""), None),
        (flood(2) + traceback("queue.get()", "RuntimeError: the workers are gone\n"), True),
        (INDEXING + traceback("grid[image, row, column] = 1"), False),
        (INDEXING + traceback("kept = boxes[scores > 0.5]"), True),
        (INDEXING + traceback("x = x[:, None] * 2"), True),
        (traceback("x = F.embedding(ids, table)", ASSERT_ERROR + HINT), False),
        (traceback("x = F.embedding(ids, table)", ASSERT_ERROR), None),
        (
            "$ CUDA_LAUNCH_BLOCKING=1 python train.py\n" + traceback("x = f(ids)", ASSERT_ERROR),
            False,
        ),
        (INDEXING + traceback(error=ASSERT_ERROR + HINT, below=BACKWARD), False),
        (flood(2) + traceback(error=ASSERT_ERROR + HINT, below=BACKWARD), True),
        (BLOCKING + traceback("x = float(scale) * table[ids]", ASSERT_ERROR), False),
        (BLOCKING + traceback("x = float(F.nll_loss(x, y))", ASSERT_ERROR), False),
        (BLOCKING + traceback("x = F.one_hot(y.to(device), 4)", ASSERT_ERROR), False),
        (BLOCKING + traceback("x = float(loss)", ASSERT_ERROR), True),
        (BLOCKING + traceback("x = batch['ids'].to(device)", ASSERT_ERROR), True),
        (flood(2) + traceback("x = F.nll_loss(x, y.to(torch.int64))"), False),
        (traceback("x = F.linear(x, weight)", CUBLAS), None),
        (traceback("x = x @ x", OUT_OF_MEMORY), False),
    ],
)
def test_whether_the_traceback_misleads(text, misleading):
    found = triage(text).traceback
    assert (found.misleading, found.user_frame.bystander) == (misleading, bool(misleading))
    assert found.reason


@pytest.mark.parametrize(
    "path",
    [
        f"{TORCH}/nn/functional.py",
        "/usr/lib/python3.11/contextlib.py",
        r"C:\Users\me\miniconda3\envs\ml\lib\contextlib.py",
        r"D:\py\Lib\multiprocessing\pool.py",
        r"C:\Program Files\Python310\lib\json\encoder.py",
        "/opt/venv/bin/yolo",
        "<frozen runpy>",
        ".../torch/nn/modules/module.py",
    ],
)
def test_installed_code_is_not_the_users(path):
    below = f'  File "{path}", line 5, in call\n    return f()\n'
    assert triage(traceback("model(x)", below=below)).traceback.user_frame.line == 41


def test_a_librarys_function_names_the_op_where_its_last_line_does_not():
    below = f'  File "{TORCH}/nn/functional.py", line 5, in embedding\n    padding, sparse)\n'
    assert triage(LOOKUP + traceback("table(ids)", below=below)).traceback.misleading is False


def test_a_later_error_on_the_same_line_does_not_vouch_for_the_traceback():
    text = flood(2) + traceback("q.get()", "OSError: gone\n") + "terminate called\n"
    assert triage(" ".join((text + ASSERT_ERROR + HINT).split())).traceback.misleading is True


def test_a_dump_without_its_heading_is_still_deepest_first():
    text = '  File "net.py", line 5 in forward\n  File "run.py", line 9 in main\n'
    assert triage(text + "Segmentation fault\n").traceback.user_frame.file == "net.py"


def test_serialized_torchscript_is_not_the_users_code():
    error = (
        "RuntimeError: The following operation failed in the TorchScript interpreter.\n"
        '  File "code/__torch__/net.py", line 5, in forward\n    return torch.embedding(w, x)\n'
    )
    assert triage(traceback("model(x)", error + ASSERT_ERROR)).traceback.user_frame.line == 41


def test_a_stack_of_library_frames_borrows_the_users_from_the_same_error():
    worker = f'  File "{TORCH}/cuda/streams.py", line 5, in wait\n    event.synchronize()\n'
    assert triage(worker + ASSERT_ERROR + traceback()).traceback.user_frame.line == 41


def test_a_workers_traceback_continues_the_one_that_raised_it_again():
    inner = '  File "/srv/job/lib/net.py", line 7, in forward\n    x = F.embedding(ids, table)\n'
    caught = "RuntimeError: Caught RuntimeError in replica 0 on device 0.\n"
    text = traceback(
        "model(x)", f"{caught}Original Traceback (most recent call last):\n{inner}{ASSERT_ERROR}"
    )
    assert [frame.line for frame in triage(text).traceback.frames] == [90, 41, 7]


@pytest.mark.parametrize(
    ("text", "place"),
    [
        (
            "<ipython-input-3-ab12> in fit()\n      5 a = 1\n----> 6 loss.item()\n" + ASSERT_ERROR,
            ("<ipython-input-3-ab12>", 6),
        ),
        (
            "Cell In[3], line 6\n      5 a = 1\n----> 6 loss.item()\n" + ASSERT_ERROR,
            ("Cell In[3]", 6),
        ),
        (
            f"Exception has occurred: RuntimeError\n{ASSERT_ERROR[14:]}"
            '  File "a.py", line 6, in f\n    loss.item()\n  File "b.py", line 2, in g\n',
            ("a.py", 6),
        ),
    ],
    ids=["old-ipython", "new-ipython", "debugger"],
)
def test_notebook_and_debugger_frames(text, place):
    frame = triage(text).traceback.user_frame
    assert (frame.file, frame.line, frame.code) == (*place, "loss.item()")


def test_interleaved_ranks_keep_their_own_tracebacks():
    other = prefixed("[rank0]: ", traceback("dist.barrier()", CUBLAS).replace("41", "77"))
    failed = prefixed("[rank1]: ", traceback())
    mixed = zip(other.splitlines(True), failed.splitlines(True), strict=False)
    report = triage(flood(2) + "".join(a + b for a, b in mixed))
    assert report.traceback.user_frame.line == 41
    assert [(rank.rank, rank.state) for rank in report.ranks] == [(1, "root"), (0, "after-effect")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (CUBLAS + flood(2), [("class-target", "root"), ("cublas-error", "after-effect")]),
        (CUBLAS, [("cublas-error", "root")]),
        (OUT_OF_MEMORY + flood(2), [("class-target", "root"), ("out-of-memory", "other")]),
        (
            prefixed("[rank1]: ", OUT_OF_MEMORY) + prefixed("[rank0]: ", flood(2)),
            [("out-of-memory", "root"), ("class-target", "other")],
        ),
        (
            TIMEOUT + OUT_OF_MEMORY,
            [("out-of-memory", "root"), ("collective-timeout", "after-effect")],
        ),
        (
            flood(2) + "Segmentation fault\n",
            [("class-target", "root"), ("segfault", "after-effect")],
        ),
        (LOOKUP + flood(2), [("index-select", "root"), ("class-target", "other")]),
        (
            "NCCL communicator was aborted\n" + TIMEOUT,
            [("collective-timeout", "root"), ("nccl-error", "after-effect")],
        ),
    ],
)
def test_one_root_among_the_noise(text, expected):
    assert roles(triage(text)) == expected


def test_a_timeout_points_at_the_rank_that_raised_or_said_nothing():
    waiting = "[rank1]: step 5\n" + prefixed("[rank0]: ", TIMEOUT)
    assert "rank 1, which reported nothing" in triage(waiting).verdict
    report = triage(prefixed("[rank1]: ", traceback("row['x']", "KeyError: 'x'\n")) + waiting)
    assert (report.ranks[0].rank, report.ranks[0].state) == (1, "root")
    assert "rank 1: KeyError" in report.events[0].causes[0].evidence[0]


@pytest.mark.parametrize("timed", [True, False])
def test_files_are_ordered_by_the_clock_or_else_a_warning_says_not(tmp_path, timed):
    for rank in range(70):
        stamp = f"2025-03-12 14:20:{5 if rank == 68 else 30:02} " * timed
        (tmp_path / f"rank{rank}.log").write_text(prefixed(stamp, CRASH))
    report = read_files([tmp_path])
    assert (report.events[0].count, len(report.ranks)) == (350, 70)
    assert (report.ranks[0].rank, bool(report.warnings)) == (68 if timed else 0, not timed)
    assert report.traceback.user_frame.line == 41 and report.excerpt


@pytest.mark.parametrize(
    ("kernel", "condition", "position"),
    [
        (
            "Loss.cu:1: nll_loss_forward_no_reduce_cuda_kernel",
            "cur_target < n_classes",
            "position 2053 to 2054, 2057 ",
        ),
        (
            "IndexKernelUtils.cu:1: vectorized_gather_kernel",
            'ind >=0 && ind < ind_dim_size && "vectorized gather kernel index out of bounds"',
            "i = 2 ",
        ),
        ("Loss.cu:1: nll_loss_forward_reduce_cuda_kernel_2d", "t < n_classes", None),
        ("ClassNLLCriterion.cu:1: no_reduce_kernel", "cur_target < n_classes", None),
        ("Indexing.cu:1: indexSelectSmallIndex", "srcIndex < srcSelectDimSize", None),
    ],
)
def test_a_position_only_where_block_and_thread_prove_it(kernel, condition, position):
    (event,) = triage("".join(assertion(t, 2, condition, kernel) for t in (9, 5, 6))).events
    assert [(x.block, x.threads) for x in event.launches] == [((2, 0, 0), ((5, 6), (9, 9)))]
    assert position in event.position if position else event.position is None


def test_the_next_step_reruns_the_logs_own_command_safely_quoted():
    step = triage(
        "me@box:~$ python train.py --name '$(touch x)' 2>&1 | tee log\n" + CRASH
    ).next_step
    assert step.command == "cudatriage run -- python train.py --name '$(touch x)'"
    step = triage(CRASH.replace("/srv/job/train.py", "my job;.py")).next_step
    assert shlex.split(step.command)[-1] == "my job;.py"


@pytest.mark.parametrize("stack", ["PyTorch version: 1.6.0\n", "import mxnet\n", "Python 3.6.10\n"])
def test_the_check_leads_where_the_probe_cannot_enter(stack):
    report = triage(stack + CRASH)
    assert report.next_step.command == report.events[0].causes[0].check


@pytest.mark.parametrize("stack", ["PyTorch version: 1.13.1\n", "Python 3.8.10\n"])
def test_an_old_job_that_can_be_probed_is_offered_a_rerun(stack):
    assert triage(stack + CRASH).next_step.command.startswith("cudatriage run --")


def test_a_throughput_line_does_not_make_a_job_mxnet():
    report = triage("Epoch[0] Batch [20] Speed: 41.5 samples/sec\n" + flood(2))
    assert "framework" not in report.environment
    assert report.next_step.command.startswith("cudatriage run --")


def test_environment_and_variables_come_from_the_log_alone(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    head = "PyTorch version: 2.5.1+cu124\nGPU 0: NVIDIA H100\nexport WORLD_SIZE=8\nHF_TOKEN=abc\n"
    report = triage(head + CRASH)
    assert report.environment == {"torch": "2.5.1+cu124", "gpu": "NVIDIA H100", "python": "3.11"}
    assert report.variables == {"WORLD_SIZE": "8"}  # not the error's own advice to set one
