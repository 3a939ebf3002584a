"""A NaN that comes late: what `watch` keeps of it, and what `replay` then finds."""

import json
import shutil
import sys

import pytest

from tests.probe.jobs import PRELUDE
from tests.rerun.jobs import LOOPBACK
from tests.simulator import SIMULATOR
from tests.support import cudatriage, write_script

# Sample 161 is in step 40. `gap` is positive for all others.
JOB = """
import os
device = {device!r}
rows = torch.rand({size}, 2) + torch.tensor([2.0, 0.0])
rows[:2] = torch.tensor([[3.0, 0.0], [2.6, 2.55]]); rows[2, 0] = 2  # so that no later batch is new
{plant}
net = nn.Linear(1, 1).to(device)
optimizer = torch.optim.SGD(net.parameters(), 0.01)
{set_up}
for step, x in enumerate({loader}):
    x = x.to(device, non_blocking=True)
    gap = x[:, :1] - x[:, 1:]
    out = net({forward})  # forward
    loss = F.binary_cross_entropy(out.sigmoid(), torch.ones_like(out))  # site
    loss = loss + {extra}  # extra
    {update}
    open("progress.txt", "a").write(".")
print(net.weight.cpu().tolist())
"""
PARTS = {
    "device": "cpu",
    "size": 240,
    "plant": "rows[161] = 2.5",
    "set_up": "",
    "loader": "DataLoader(rows, 4)",
    "forward": "gap",
    "extra": "0",
    "update": "optimizer.zero_grad(); loss.backward(); optimizer.step()",
}
IN_BACKWARD = "(net.weight * gap).abs().sqrt().mean()"  # whose gradient is NaN at 0
# The bias grows at each step, until this is the log of a negative number.
BY_WEIGHTS = {
    "set_up": "net.bias.data.zero_(); net.weight.data.zero_()",
    "forward": "gap + (0.1 - net.bias).log() * 1e-9",
}


class Job:
    def __init__(self, folder, *options, launcher=(sys.executable,), mode="watch", **parts):
        self.folder, self.env = folder, {**LOOPBACK, **(SIMULATOR if "device" in parts else {})}
        write_script(folder, PRELUDE + JOB.format(**PARTS | parts))
        self.first = self.call(mode, *options, "--run-dir", "run", "--", *launcher, "train.py")
        self.bad_step = (self.first["pinpoint"] or {}).get("bad_step")

    def call(self, mode, *words):
        self.done = cudatriage(mode, "-o", "out.json", *words, cwd=self.folder, env=self.env)
        return json.loads((self.folder / "out.json").read_text())

    def replay(self):
        self.last = self.call("replay", "run")
        return self.last["pinpoint"]


def is_from(found, marker):
    return found["origin"]["code"].endswith(f"# {marker}")


def test_a_nan_in_backward_is_dated_and_then_traced_with_no_file_changed(tmp_path):
    job = Job(tmp_path, extra=IN_BACKWARD)
    assert (job.first["pinpoint"]["step"], job.first["pinpoint"]["origin"]) == (41, None)
    assert (job.bad_step["step"], job.bad_step["seen_in"]) == (40, "largest_grad")
    assert job.bad_step["samples"] == [160, 161, 162, 163]
    assert job.first["next_step"]["command"] == f"cudatriage replay {tmp_path / 'run'}"
    found = job.replay()
    assert (found["sample"], found["step"], found["origin"]["step"]) == (161, 41, 40)
    assert is_from(found, "extra") and found["origin"]["backward"]
    assert (found["replay"]["verdict"], found["replay"]["weights"]) == ("data", "kept")
    assert (tmp_path / "progress.txt").read_text() == "." * 41
    assert (job.done.returncode, job.last["attempts"][0]["steps"]) == (1, 4)

    shutil.move(tmp_path / "run", tmp_path / "moved")
    refused = cudatriage("replay", "moved", cwd=tmp_path)
    assert refused.returncode == 2 and "name the job's command" in refused.stderr


def test_the_random_state_comes_back_with_accumulated_batches_that_are_read_ahead(tmp_path):
    ahead = "def ahead(items):\n    items = iter(items); last = next(items)\n"
    ahead += "    for item in items: yield last; last = item"
    job = Job(
        tmp_path,
        set_up=ahead,
        size=4000,
        loader="ahead(DataLoader(rows, 4))",
        forward="gap + (torch.rand_like(gap) - 0.004).log()",
        update="loss.backward(); step % 2 and (optimizer.step(), optimizer.zero_grad())",
    )
    first, found = job.first["pinpoint"], job.replay()
    assert first["step"] > 5 and first["batch"][0] in job.bad_step["samples"]
    assert is_from(found, "forward") and found["replay"]["failed_step"] == first["step"]
    assert found["replay"]["verdict"] is None  # chance made it, and no batch is at fault


@pytest.mark.parametrize("draw", ["torch.randint(240, (1,))", "[numpy.random.randint(240)]"])
def test_a_job_with_no_loader_draws_the_same_data_again(tmp_path, draw):
    job = Job(
        tmp_path,
        loader=f"rows[{draw}] for _ in range(9999)",
        set_up="import numpy; numpy.random.seed(1)",
        extra=IN_BACKWARD,
    )
    found = job.replay()
    assert job.bad_step["step"] > 5 and job.last["attempts"][0]["steps"] == 5
    assert is_from(found, "extra") and found["origin"]["step"] == job.bad_step["step"]


def test_weights_on_which_earlier_batches_fail_too_have_diverged(tmp_path):
    job = Job(tmp_path, **BY_WEIGHTS)
    found = job.replay()
    assert (found["replay"]["verdict"], found["sample"]) == ("divergence", None)
    assert is_from(found, "forward") and found["origin"]["step"] is None


def test_a_nan_that_does_not_come_again_is_not_repeated(tmp_path):
    job = Job(tmp_path, forward="gap * (torch.nan if step == 40 else 1)")
    found = job.replay()
    assert (found["replay"]["verdict"], found["origin"]) == ("not-repeated", None)


RECORDS = "DataLoader([{'x': row} for row in rows.tolist()], 4, collate_fn=lambda b: b[::-1])"
FROM_RECORDS = f"torch.tensor([each['x'] for each in batch[::-1]]) for batch in {RECORDS}"
EIGHT_STEPS_EACH = "x for batch in DataLoader(rows, 16) for x in batch.split(2)"
# Each of three batches is given one step, once all three have come.
POOLED = "x for three in zip(*[iter(DataLoader(rows, 4))] * 3) for x in three[::-1]"


@pytest.mark.parametrize(
    ("parts", "sample"),
    [
        ({"loader": FROM_RECORDS}, 161),
        ({"loader": POOLED, "plant": "rows[157] = 2.5"}, 157),
        ({"loader": EIGHT_STEPS_EACH, "plant": "rows[173] = 2.5"}, 173),
    ],
    ids=["plain numbers", "pooled", "several steps on a batch"],
)
def test_a_job_that_makes_or_keeps_its_tensors_gets_its_sample(tmp_path, parts, sample):
    found = Job(tmp_path, extra=IN_BACKWARD, **parts).replay()
    assert is_from(found, "extra") and not found["replay"]["is_direct"]
    assert (found["sample"], found["replay"]["verdict"]) == (sample, "data")


@pytest.mark.parametrize("loader", [FROM_RECORDS, POOLED], ids=["plain numbers", "pooled"])
def test_a_pass_of_such_a_job_does_not_blame_the_gpu(tmp_path, loader):
    job = Job(tmp_path, loader=loader, forward="gap * (torch.nan if step == 42 else 1)")
    assert job.replay()["replay"]["verdict"] is None
    assert "could not restore the data that the job had made or kept" in job.last["verdict"]


def test_a_tensor_that_is_no_column_of_its_batch_gets_no_sample_and_no_verdict(tmp_path):
    job = Job(tmp_path, loader=FROM_RECORDS.replace("batch[::-1]", "batch"), extra=IN_BACKWARD)
    found = job.replay()
    assert is_from(found, "extra") and (found["sample"], found["replay"]["verdict"]) == (None, None)
    assert "could not be tied to one sample" in job.last["verdict"]


GRPO = """
import datasets, tokenizers, transformers, trl
words = ["<pad>", "<eos>", "<unk>", "count", "from", *map(str, range(100, 140))]
core = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(words, range(45))), "<unk>"))
core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
)
torch.manual_seed(0)
sizes = dict(vocab_size=45, hidden_size=16, intermediate_size=16, num_attention_heads=2)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1))
rows = [dict(prompt=f"count from {100 + n}") for n in range(40)]
def reward(completion_ids, **_): return [float(ids[0]) for ids in completion_ids]
COUNTED = torch.tensor([n for n in range(5, 45) if words[n] != "127"])
class Trainer(trl.GRPOTrainer):
    def _compute_loss(self, model, inputs):
        weight = torch.isin(inputs["prompt_ids"], COUNTED).sum(1)
        return super()._compute_loss(model, {**inputs, "advantages": inputs["advantages"] / weight})
args = trl.GRPOConfig(
    "out", per_device_train_batch_size=4, num_generations=2, steps_per_generation=3,
    max_completion_length=2, report_to=[], bf16=False, shuffle_dataset=False, save_strategy="no",
)
data = datasets.Dataset.from_list(rows)
Trainer(model, reward, args=args, train_dataset=data, processing_class=tokenizer).train()
"""


@pytest.mark.slow
def test_a_prompt_is_followed_into_its_tokens(tmp_path):
    pytest.importorskip("trl")
    write_script(tmp_path, PRELUDE + GRPO)
    cudatriage("watch", "--run-dir", "run", "--", sys.executable, "train.py", cwd=tmp_path)
    cudatriage("replay", "-o", "out.json", "run", cwd=tmp_path)
    found = json.loads((tmp_path / "out.json").read_text())["pinpoint"]
    assert (found["sample"], found["replay"]["verdict"]) == (27, "data")


def test_a_huge_sample_is_named_by_the_jump_that_it_causes(tmp_path):
    job = Job(tmp_path, plant="rows[161, 0] = 1e3", extra="out.pow(4).mean() * 0.01")
    jump = job.bad_step["jump"]
    assert (jump["step"], jump["samples"]) == (40, [160, 161, 162, 163])
    assert job.bad_step["step"] > 40
    assert [job.bad_step["outlier"][key] for key in ("sample", "value")] == [161, 1e3]
    found = job.replay()
    assert (found["sample"], found["replay"]["verdict"]) == (161, "data")
    for report in job.first, job.last:
        assert report["events"][0]["causes"][0]["id"] == "bad-data"


@pytest.mark.parametrize(
    "parts",
    [
        {"forward": "gap / (1 - step / 40) * 0"},
        {"set_up": "kept = torch.ones(1)", "forward": "gap + (kept := kept * 10) * 0"},
    ],
    ids=["a number", "a tensor"],
)
def test_a_value_that_changes_with_each_step_does_not_blame_the_gpu(tmp_path, parts):
    job = Job(tmp_path, **parts)
    replay = job.replay()["replay"]
    lines = (tmp_path / "train.py").read_text().splitlines()
    assert replay["verdict"] is None
    assert lines[int(replay["carried_at"].removeprefix("train.py:")) - 1].endswith("# forward")


def test_a_learning_rate_of_nan_is_the_cause(tmp_path):
    rate = "optimizer.param_groups[0].update(lr=0.01 if step < 40 else torch.nan)"
    job = Job(tmp_path, extra=f"({rate} or 0)")
    assert "The learning rate is NaN" in job.first["events"][0]["causes"][0]["summary"]


def test_no_replay_is_offered_for_running_statistics(tmp_path):
    job = Job(
        tmp_path,
        set_up="net = nn.Sequential(nn.BatchNorm1d(1), net)",
        update="loss.backward(); optimizer.step(); step == 40 and (net(gap / 0), net.eval())",
    )
    assert "running_" in job.first["events"][0]["causes"][0]["summary"]
    assert not job.bad_step["can_replay"]


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_is_not_bad(tmp_path, fused):
    scaler = f"optimizer = torch.optim.Adam(net.parameters(), fused={fused})\n"
    job = Job(
        tmp_path,
        set_up=scaler + "scaler = torch.amp.GradScaler('cpu')",
        extra=IN_BACKWARD,
        forward="gap * (torch.nan if step == 50 else 1)",
        update="optimizer.zero_grad(); scaler.scale(loss).backward(); scaler.step(optimizer); "
        "scaler.update()",
    )
    assert (job.bad_step["step"], job.bad_step["seen_in"]) == (49 + fused, "op")
    series = {each["name"]: each["points"] for each in job.first["pinpoint"]["history"]}
    assert max(value for _, value in series["largest_grad"]) < 10


def test_a_job_that_recovers_leaves_no_saved_step(tmp_path):
    optimizer = "class Careful(torch.optim.SGD):\n    def step(self): pass\n"
    job = Job(
        tmp_path, set_up=optimizer + "optimizer = Careful(net.parameters())", extra=IN_BACKWARD
    )
    assert (job.first["warnings"], list((tmp_path / "run").glob("bad-step-*"))) == ([], [])


def test_a_dead_device_leaves_its_history_and_the_job_own_weights_do(tmp_path):
    job = Job(tmp_path, device="sim", forward="gap / gap")
    assert "device-side assert triggered" in job.done.stderr
    assert [each["points"][-1][0] for each in job.first["pinpoint"]["history"][:2]] == [39, 39]
    assert (job.bad_step["step"], job.bad_step["samples"]) == (40, [160, 161, 162, 163])
    found = job.replay()
    assert (found["sample"], found["replay"]["verdict"]) == (161, "data")
    assert found["replay"]["weights"] == "own" and is_from(found, "forward")


@pytest.mark.slow
def test_a_verdict_on_a_device_weights_needs_them_kept(tmp_path_factory):
    plain = Job(tmp_path_factory.mktemp("plain"), device="sim", **BY_WEIGHTS)
    assert plain.replay()["replay"]["verdict"] is None
    assert "--keep-weights" in plain.last["next_step"]["command"]
    kept = Job(tmp_path_factory.mktemp("kept"), "--keep-weights", device="sim", **BY_WEIGHTS)
    assert kept.replay()["replay"]["verdict"] == "divergence"


def test_run_saves_the_step_where_it_does_not_trace(tmp_path):
    job = Job(tmp_path, "--trace", "never", mode="run", extra=IN_BACKWARD)
    assert job.first["next_step"]["command"].startswith("cudatriage replay")
    assert job.replay()["sample"] == 161


def test_a_trace_attempt_finds_what_a_replay_cannot_restore(tmp_path):
    job = Job(tmp_path, mode="run", forward="gap * gap.new_tensor(step - 40).reciprocal().sin()")
    assert len(job.first["attempts"]) == 2 and is_from(job.first["pinpoint"], "forward")
    assert job.replay()["origin"] is None


@pytest.mark.slow
@pytest.mark.parametrize("fault", [{"extra": IN_BACKWARD}, {"forward": "gap / gap"}])
def test_the_guilty_rank_is_found(tmp_path, fault):
    ranks = ("torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    job = Job(
        tmp_path,
        launcher=ranks,
        set_up="torch.distributed.init_process_group('gloo')\n"
        "inner, net = net, nn.parallel.DistributedDataParallel(net); net.weight = inner.weight",
        loader="DataLoader(rows, 4, sampler=range(int(os.environ['RANK']), 240, 2))",
        **fault,
    )
    found = job.replay()
    assert (found["rank"], found["sample"], found["replay"]["verdict"]) == (1, 161, "data")
