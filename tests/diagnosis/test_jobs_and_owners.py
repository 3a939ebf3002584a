"""Whose kernel made an illegal access, and advice that this job's user can take."""

import dataclasses

import pytest

from cudatriage import TriageError, triage
from cudatriage.api.read_logs import read_logs
from cudatriage.diagnosis import signature_files
from tests.diagnosis.test_libraries import INDEXING, PACKAGES
from tests.logs.crashes import ASSERT_ERROR, NOTICE, prefixed
from tests.rerun.test_planning import attempt, held_against

ILLEGAL = "RuntimeError: CUDA error: an illegal memory access was encountered\n" + NOTICE
VLLM, SGLANG = "vllm/v1/engine/core.py step", "sglang/srt/managers/scheduler.py run_batch"
COMFY, TRAINER = "comfy/samplers.py sample", "trl/trainer/grpo_trainer.py training_step"
INDUCTOR, REPLAY = "torch/_inductor/utils.py run", "torch/cuda/graphs.py replay"
FLASH = "flash_attn/flash_attn_interface.py forward"
LAUNCH = ("scans/ops.py scan row_sums[grid](", "triton/runtime/jit.py run")
SETTINGS = (
    "config: {'lowest_loss': inf, 'ramp_step': 4000, 'resume': False, 'out_dir': 'runs/a', "
    "'fill': nan, 'note': 'text too long is cut', 'fp16': True}\n"
)


def crash(*frames, error=ILLEGAL):
    """Each frame is a file, a function and perhaps a source line."""
    parts = ((*frame.split(" ", 2), "y = f(x)")[:3] for frame in frames)
    listed = "".join(
        f'  File "{PACKAGES}/{file}", line 7, in {function}\n    {code}\n'
        for file, function, code in parts
    )
    return f"Traceback (most recent call last):\n{listed}{error}"


def first(log):
    return triage(log).events[0].causes[0]


@pytest.mark.parametrize(
    ("frames", "owner", "switch"),
    [
        ([INDUCTOR], "Inductor", "TORCH_COMPILE_DISABLE=1"),
        ([VLLM, INDUCTOR], "Inductor", "--enforce-eager"),
        ([TRAINER, VLLM, REPLAY], "CUDA graph", "enforce_eager=True"),
        ([SGLANG, REPLAY], "CUDA graph", "--disable-cuda-graph"),
        ([FLASH], "flash_attn", "attn_implementation='sdpa'"),
        ([VLLM, INDUCTOR, FLASH], "flash_attn", "--attention-backend"),
        ([COMFY, "xformers/ops/fmha.py apply"], "xformers", "--use-pytorch-cross-attention"),
        ([SGLANG, *LAUNCH], "row_sums", "--chunked-prefill-size"),
        (["voxels/pool.py forward out = pool_cuda.pool(x)"], "pool_cuda.pool", "another GPU"),
    ],
)
def test_the_owner_is_a_suspect_with_this_jobs_switch(frames, owner, switch):
    report = triage(crash(*frames))
    cause = report.events[0].causes[0]
    assert owner in cause.summary and switch in cause.fix and cause.evidence
    assert "suggests" not in report.verdict


def test_a_rerun_that_would_hide_the_crash_is_not_the_next_step():
    step = triage(crash(INDUCTOR)).next_step
    assert step.command is None and "TORCH_COMPILE_DISABLE=1" in step.text


def test_a_kernel_that_was_only_being_loaded_is_no_suspect():
    cause = first(crash(*LAUNCH, "triton/compiler/compiler.py _init_handles"))
    assert "does not say whose" in cause.summary and not cause.evidence


@pytest.mark.parametrize(
    ("file", "is_named"), [("/w/splat/csrc/tiles.cu", True), ("/w/c10/cuda/Stream.cpp", False)]
)
def test_a_message_names_an_extension_but_not_torch(file, is_named):
    cause = first(f"{file}:88: CUDA error: an illegal memory access was encountered\n")
    assert ("splat/csrc/tiles.cu" in cause.summary, bool(cause.evidence)) == (is_named, is_named)


def test_a_windows_file_after_the_message_names_the_extension():
    cause = first(r"CUDA error: an illegal memory access was encountered (at C:\q\gemm.cuh:12)")
    assert cause.summary.endswith(r"of q\gemm.cuh.")


@pytest.mark.parametrize(
    ("message", "has_owner"),
    [("invalid configuration argument", True), ("no kernel image is available", False)],
)
def test_a_bad_launch_has_an_owner_but_a_wrong_build_has_none(message, has_owner):
    cause = first(crash(COMFY, FLASH, error=f"RuntimeError: CUDA error: {message}\n"))
    assert ("--use-pytorch-cross-attention" in cause.fix) == has_owner


def test_the_next_step_is_the_same_switch_as_the_first_fix():
    step = triage(crash(SGLANG, "sglang/srt/speculative/worker.py verify")).next_step
    assert step.text.startswith("Start SGLang without --speculative-algorithm")


def test_a_server_is_known_by_its_prefix_and_hears_nothing_of_training():
    report = triage(prefixed("(EngineCore_DP0 pid=7) ", "busy\n" + ILLEGAL))
    assert "--enforce-eager" in report.next_step.text
    assert [cause.id for cause in report.events[0].causes] == ["environment", "index-logic"]


def test_a_trainer_that_runs_a_server_is_still_a_trainer():
    log = "(EngineCore_DP0 pid=7) ready\n" + crash(TRAINER, error=ASSERT_ERROR)
    assert "label-range" in [cause.id for cause in triage(log).events[0].causes]


def test_only_a_recent_warning_is_evidence():
    warning = "WARNING: the prompt is 9 tokens too long\n"
    assert first(warning + INDEXING).id == "sequence-too-long"
    assert first(warning + crash(*[COMFY] * 40, error=ASSERT_ERROR)).id == "sequence-too-long"
    assert not first(warning + "image saved\n" * 50 + INDEXING).evidence


def test_settings_are_no_evidence_but_a_long_line_of_metrics_is():
    report = triage(SETTINGS + crash("net.py forward", error=ASSERT_ERROR))
    assert not report.metrics and not any(cause.evidence for cause in report.events[0].causes)
    rewards = ", ".join(f"'reward_{n}': 0.5" for n in range(12))
    assert first(f"{{'loss': nan, {rewards}}}\n{ASSERT_ERROR}").id == "non-finite"


def test_what_would_settle_it_is_shown_only_without_evidence():
    assert "does not say which check" in first(ASSERT_ERROR).summary
    causes = triage("step 1 loss=0.4\nstep 2 loss=nan\n" + ASSERT_ERROR).events[0].causes
    assert not any("does not say" in cause.summary for cause in causes)


def test_a_teams_job_gives_built_in_rules_its_switch(tmp_path):
    job = (
        'format = 2\n[[job]]\nid = "ours"\nkind = "server"\nlike = "vllm"\nstack = "acme/"\n'
        'switches = { graphs = "Set ACME_GRAPHS=0" }\n'
    )
    (tmp_path / "team.toml").write_text(job)
    (tmp_path / "job.log").write_text(crash("acme/serve.py main", REPLAY))
    report = read_logs([tmp_path / "job.log"], signature_files.load([tmp_path]))
    assert report.next_step.text.startswith("Set ACME_GRAPHS=0.")
    (tmp_path / "team.toml").write_text(job.replace('"vllm"', '"vlm"'))
    with pytest.raises(TriageError, match=r"team\.toml:5: there is no job 'vlm'"):
        signature_files.load([tmp_path])


@pytest.mark.parametrize(
    ("frame", "put_back", "options"),
    [
        (INDUCTOR, {}, "--keep-compile"),
        (INDUCTOR, {"eager": False}, "--keep-compile --no-blocking"),
        (FLASH, {}, "--no-blocking"),
        (FLASH, {"blocking": False}, "--no-blocking --keep-compile"),
        (FLASH, {"blocking": False, "eager": False}, "--keep-compile --no-blocking --seed 1007"),
    ],
)
def test_a_crash_that_is_gone_puts_our_changes_back_one_at_a_time(frame, put_back, options):
    healthy = attempt(ending={"status": 0})
    conditions = dataclasses.replace(healthy.conditions, **put_back)
    report = held_against(crash(frame), dataclasses.replace(healthy, conditions=conditions))
    assert report.next_step.command.startswith(f"cudatriage run {options} -- ")
