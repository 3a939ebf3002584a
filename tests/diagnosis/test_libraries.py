"""Advice from a log in a library's own terms, and the next step for each kind of job."""

import pytest

from cudatriage import triage
from tests.logs.crashes import ASSERT_ERROR, CRASH, HINT, NOTICE, assertion

PACKAGES = "/opt/venv/lib/python3.11/site-packages"
LOOKUP = assertion(condition="srcIndex < srcSelectDimSize", kernel="Indexing.cu:9: indexSelect")
GATHER = assertion(
    condition='idx_dim >= 0 && idx_dim < index_size && "index out of bounds"',
    kernel="ScatterGatherKernel.cu:9: operator()",
)
INDEX = '-sizes[i] <= index && index < sizes[i] && "index out of bounds"'
INDEXING = assertion(condition=INDEX, kernel="IndexKernel.cu:93: operator()")
TRAINER = "transformers/trainer.py:compute_loss"
BERT = "transformers/models/bert/modeling_bert.py:forward"
LLAMA = "transformers/models/llama/modeling_llama.py:forward"
SAMPLING = "transformers/generation/utils.py:_sample"


def crash(kernel, file, function="forward", code="x = self.step(x)", blocking=False):
    path = file if file.startswith("/") else f"{PACKAGES}/{file}"
    frame = f'  File "{path}", line 70, in {function}\n    {code}\n'
    ending = ASSERT_ERROR + NOTICE * (not blocking) + HINT
    return f"{kernel}Traceback (most recent call last):\n{frame}{ending}"


def through(kernel, *places):
    """A late error's traceback, from places written as `file:function`."""
    frames = (place.split(":") for place in places)
    listed = "".join(
        f'  File "{PACKAGES}/{file}", line 70, in {function}\n    x = x.cpu()\n'
        for file, function in frames
    )
    return f"{kernel}Traceback (most recent call last):\n{listed}{ASSERT_ERROR}{NOTICE}{HINT}"


def causes(log):
    return triage(log).events[0].causes


@pytest.mark.parametrize("folder", [PACKAGES, "/srv/clones/mmsegmentation"])
def test_a_library_is_known_when_installed_and_when_cloned(folder):
    first = causes(crash(assertion(), f"{folder}/mmseg/models/losses/accuracy.py"))[0]
    assert first.id == "label-range" and "auxiliary_head" in first.fix


def test_a_library_that_is_merely_present_is_no_evidence():
    first = causes(crash(LOOKUP, "llamafactory/train/tuner.py"))[0]
    assert "resize_vocab" in first.fix and first.evidence == ()


def test_a_rewording_keeps_the_causes_place_and_its_clues():
    log = crash(LOOKUP, "sentence_transformers/models/Pooling.py")
    assert [cause.id for cause in causes(log)][:2] == ["vocab-mismatch", "sequence-too-long"]
    first = causes("Token indices sequence length is longer than the maximum\n" + log)[0]
    assert "model.max_seq_length" in first.fix and "warns about length" in first.evidence[0]


@pytest.mark.parametrize(
    ("blocking", "expected"), [(True, "sequence-too-long"), (False, "vocab-mismatch")]
)
def test_a_word_in_a_bystanders_line_is_no_evidence(blocking, expected):
    log = crash(LOOKUP, "/srv/net.py", code="y = rotary(x)", blocking=blocking)
    first = causes(log)[0]
    assert (first.id, bool(first.evidence)) == (expected, blocking)


def test_a_job_that_only_generates_has_no_labels():
    assert causes(crash(GATHER, "/srv/net.py"))[0].id == "label-range"
    generating = causes(crash(GATHER, "transformers/pipelines/base.py"))
    assert generating and "label-range" not in [cause.id for cause in generating]


def test_a_server_is_not_told_to_run_a_training_script():
    log = "INFO: Uvicorn running on port 8000\n" + crash(LOOKUP, "vllm/worker/worker.py")
    assert triage(log).next_step.command == "cudatriage run -- YOUR_SERVER_COMMAND"
    assert triage(CRASH).next_step.command == "cudatriage run -- python /srv/job/train.py"


def test_the_sanitizers_report_names_the_kernel_and_tells_a_wrapped_offset():
    report = (
        "========= Invalid __global__ read of size 2 bytes\n"
        "=========     at mix_rows+0x4c0 in mix.py:31\n"
        "=========     and is {} bytes before the nearest allocation at 0x7f of size {} bytes\n"
    )
    event = triage(report.format("3,100,000,000", 2**32)).events[0]
    assert (event.family, "mix_rows+0x4c0 in mix.py:31" in event.message) == (
        "illegal-access",
        True,
    )
    assert "tl.int64" in event.causes[0].fix
    assert "tl.int64" not in causes(report.format(2, 2**32))[0].fix


def test_the_drivers_line_gives_way_to_the_jobs_own_assertion():
    xid = "[ 40.1] NVRM: Xid (PCI:0000:17:00): 43, pid=9, name=python\n"
    assert triage(xid).events[0].signature == "xid-job-stopped"
    assert triage(xid + CRASH).events[0].family == "class-target"


def test_paddle_is_not_sent_to_a_rerun_that_cannot_look_inside():
    report = triage("Error: paddle/phi/embedding.cu:45 Assertion `id < N` failed.")
    assert (report.events[0].family, "PaddlePaddle" in report.next_step.text) == (
        "index-select",
        True,
    )


@pytest.mark.parametrize(
    ("kernel", "places", "expected"),
    [
        ("", [TRAINER, LLAMA], "vocab-mismatch"),
        ("", [TRAINER, LLAMA, "torch/nn/functional.py:layer_norm"], "vocab-mismatch"),
        (GATHER, [TRAINER, LLAMA], "vocab-mismatch"),
        ("", [TRAINER, BERT], "sequence-too-long"),
        ("", [TRAINER, BERT, "torch/nn/functional.py:cross_entropy"], "label-range"),
        ("", [TRAINER, "transformers/models/vit/modeling_vit.py:forward"], "index-logic"),
    ],
)
def test_where_the_traceback_ends_orders_the_causes_but_is_no_evidence(kernel, places, expected):
    report = triage(through(kernel, *places))
    first = report.events[0].causes[0]
    assert (first.id, first.evidence, "suggests" in report.verdict) == (expected, (), False)


def test_a_lookup_does_not_tell_tokens_from_positions():
    log = crash("", "/srv/net.py", code="y = F.embedding(ids, table)", blocking=True)
    found = causes(log)
    assert (found[0].id, found[0].evidence) == ("vocab-mismatch", ())
    assert "suggests" not in triage(log).verdict


def test_only_a_traceback_that_ends_in_the_sampling_loop_points_to_nan():
    assert causes(through("", SAMPLING))[0].id == "non-finite"
    assert causes(through("", SAMPLING, LLAMA))[0].id == "vocab-mismatch"


@pytest.mark.parametrize(
    ("bound", "expected", "claimed"),
    [(10, "index-logic", False), (128, "index-logic", False), (512, "sequence-too-long", True)],
)
def test_a_small_bound_is_not_taken_for_a_position_table(bound, expected, claimed):
    condition = f"index out of bounds: 0 <= tmp2 < {bound}"
    first = causes(assertion(condition=condition, kernel="unknown:0: unknown"))[0]
    assert (first.id, bool(first.evidence)) == (expected, claimed)


@pytest.mark.parametrize(
    ("entry", "inside"),
    [
        ("mmdet/apis/inference.py:inference_detector", "mmdet/models/utils/misc.py:unmap"),
        ("mmseg/apis/inference.py:inference_model", "mmseg/models/utils/wrappers.py:resize"),
        ("ultralytics/engine/predictor.py:stream_inference", "ultralytics/utils/ops.py:nms"),
        ("detectron2/modeling/meta_arch/rcnn.py:inference", "detectron2/m/fast_rcnn.py:predict"),
        (
            "torchvision/models/detection/roi_heads.py:postprocess_detections",
            "torchvision/models/detection/roi_heads.py:forward",
        ),
        ("sentence_transformers/SentenceTransformer.py:encode", "net.py:forward"),
        ("stable-diffusion-webui/modules/processing.py:process_images", "net.py:forward"),
        ("ComfyUI/execution.py:execute", "net.py:forward"),
    ],
)
def test_a_job_that_only_predicts_gets_no_advice_about_labels(entry, inside):
    assert causes(through(INDEXING, inside))[0].id == "label-range"
    assert "label-range" not in [cause.id for cause in causes(through(INDEXING, entry, inside))]


@pytest.mark.parametrize(
    ("kernel", "place", "words"),
    [
        (INDEXING, "sglang/srt/managers/scheduler.py:run_batch", "Upgrade the server"),
        (INDEXING, "mask2former/modeling/matcher.py:forward", "NUM_CLASSES"),
        (INDEXING, "mmseg/models/losses/cross_entropy_loss.py:<listcomp>", "class_weight"),
        (LOOKUP, "peft/peft_model.py:forward", "modules_to_save"),
    ],
)
def test_the_first_fix_is_in_the_librarys_terms(kernel, place, words):
    assert words in causes(through(kernel, place))[0].fix
    assert words not in causes(through(kernel, "net.py:forward"))[0].fix


def test_unsloth_and_a_draft_model_are_named_for_a_compiled_kernel():
    kernel = assertion(condition="index out of bounds: 0 <= x < 2048", kernel="unknown:0: unknown")
    assert "draft model" in causes(through(kernel, "vllm/v1/engine/core.py:step"))[0].fix
    fixes = {c.id: c.fix for c in causes(through(kernel, "unsloth/models/vision.py:generate"))}
    assert "unsloth_zoo" in fixes["environment"]


def test_a_fused_optimizer_may_overflow_its_offsets():
    log = through("", "deepspeed/ops/adam/fused_adam.py:step").replace(
        "device-side assert triggered", "an illegal memory access was encountered"
    )
    assert "2^31" in causes(log)[0].summary


def test_class_weights_are_blamed_only_for_the_kernel_that_looks_them_up():
    config, place = "class_weight=[0.2, 1.0],\n", "mmseg/models/losses/accuracy.py:accuracy"
    assert causes(config + through(INDEXING, place))[0].id == "index-logic"
    assert causes(config + through(assertion(), place))[0].id == "label-range"
    assert causes(through(INDEXING, place))[0].id == "label-range"


def test_copies_between_gpus_are_suspected_but_not_claimed():
    hooks = "accelerate/hooks.py:new_forward"
    rotary = LLAMA.replace("forward", "apply_rotary_pos_emb")
    report = triage(through(INDEXING, SAMPLING, hooks, rotary))
    assert (report.events[0].causes[0].id, "suggests" in report.verdict) == ("environment", False)
    assert causes(through(INDEXING, SAMPLING, rotary))[0].id == "sequence-too-long"
    embedding = GATHER.replace('"index out', '"scatter gather kernel index out')
    assert causes(through(embedding, hooks, LLAMA))[0].id == "vocab-mismatch"


@pytest.mark.parametrize("kernel", [assertion(), ""])
def test_ignore_index_is_never_advised_without_its_condition(kernel):
    fixes = {cause.id: cause.fix for cause in causes(through(kernel, "net.py:forward"))}
    assert "ignore_index only for" in fixes["label-range"]
