"""A scan without weights is exact on the data, and concludes nothing from a made-up value."""

import sys
import textwrap

import pytest

from tests.fallback.test_cases import TWO_RANKS
from tests.scan.jobs import listed, scan

# The job fails as soon as it has really used this much memory.
WITHIN_MEMORY = """
import os, resource, threading, time
def watch_memory():
    while resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1.5 * 2**20: time.sleep(0.02)
    os._exit(9)
threading.Thread(target=watch_memory, daemon=True).start()
"""
TRAINING = """
net = nn.Linear(2, 3).cuda()
optimizer = torch.optim.SGD(net.parameters(), 0.1)
x, y = torch.rand(40, 2), torch.arange(40) % 3
loader = DataLoader(TensorDataset(x, y), 4)
def step(a, b):
    loss = F.cross_entropy(net(a.cuda()), b.cuda())
    loss.backward()
    optimizer.step()
    return loss
"""


def scanned(folder, source, *options):
    done, report = scan(folder, TRAINING + textwrap.dedent(source), *options)
    return done.returncode, report


def test_a_model_of_a_billion_weights_is_scanned_in_little_memory(tmp_path):
    source = """
        layers = [nn.Linear(8192, 8192) for _ in range(16)]
        model = nn.Sequential(nn.Embedding(50, 8192), *layers, nn.Linear(8192, 3)).cuda()
        side = nn.Linear(2, 3)
        optimizer = torch.optim.AdamW(model.parameters())
        ids, x, y = torch.arange(60) % 50, torch.rand(60, 2), torch.arange(60) % 3
        ids[31], x[44, 1], y[52] = 50, torch.nan, 3
        for a, b, c in DataLoader(TensorDataset(ids, x, y), 4):
            loss = F.cross_entropy(model(a.cuda()) + side(b), c.cuda())
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        with torch.inference_mode():
            for a in DataLoader([1] * 17 + [-2], 2): assert model(a).isfinite().all()
        torch.save(model.state_dict(), "model.pt")
        assert os.path.getsize("model.pt") < 2**20
        model.load_state_dict(torch.load("model.pt"))
    """
    _, report = scan(tmp_path, WITHIN_MEMORY + textwrap.dedent(source))
    assert listed(report) == [[31, 44, 52], [17]]
    assert (report["audit"]["real_weights"], report["audit"]["left_out"]) == (False, [])


def test_a_job_that_only_logs_its_outputs_is_clean(tmp_path):
    source = """
        def evaluate(rows):
            right, losses = 0, []
            for a, b in DataLoader(rows, 4):
                right += (net(a).argmax(1) == b).sum().item()
                losses.append(F.cross_entropy(net(a), b).item())
            return right
        best = total = 0
        for epoch in range(2):
            for a, b in loader:
                loss = step(a, b)
                total = total + loss.item()
                assert torch.isfinite(loss)
            score = evaluate(TensorDataset(x[:20], y[:20]))
            if score > best: print("better", score)
    """
    status, report = scanned(tmp_path, source, "--weights", "none")
    assert (status, report["audit"]["real_weights"]) == (0, False), report["verdict"]


# Made-up values would fail each of these jobs, on some samples or on all.
MISLEADING = {
    "the check of embedding at train.py:": """
        table = nn.Embedding(3, 2)
        for a, b in loader:
            step(a, b)
            table(b + 7 - 7 * (net(a).exp().sum(1) != 3).long())
    """,
    "the check of __getitem__ at train.py:": """
        for a, b in loader:
            step(a, b)
            kept = net(a)[net(a)[:, 0] != 0]
            torch.cat([kept, kept.new_zeros(1, 3)])[b]
    """,
    "the code that the model's output decides on": """
        for a, b in loader:
            size = step(a, b).item() - 1.0986
            if abs(size) < 1e-3: F.one_hot(b, 2)
    """,
    "the check of one_hot at train.py:": """
        for a, b in loader:
            step(a, b)
            F.one_hot(b, 2 + int(net(a).abs().sum().ceil()))
    """,
    "loader 2, whose data may come from the model's output": """
        for a, b in loader: step(a, b)
        guessed = (net(x).abs().sum(1) > 0).long().tolist()
        for a, b in DataLoader([(row, label - 1) for row, label in zip(x, guessed)], 4): step(a, b)
    """,
    "all of loader 1 after 0 samples, as the data code runs a model": """
        class Features(Dataset):
            def __len__(self): return 40
            def __getitem__(self, i): return 1 / torch.tensor(net(x[i]).tolist()[:2]), y[i]
        for a, b in DataLoader(Features(), 4): step(a, b)
    """,
}


@pytest.mark.parametrize("text", MISLEADING)
def test_what_rests_on_a_made_up_value_is_left_out_and_lists_no_sample(tmp_path, text):
    status, report = scanned(tmp_path, MISLEADING[text], "--weights", "none")
    assert any(each.startswith(text) for each in report["audit"]["left_out"]), report["audit"]
    assert (report["audit"]["samples"], report["events"]) == ([], [])
    assert status not in (0, 1)


@pytest.mark.parametrize(("choice", "are_real"), [("auto", False), ("real", True)])
def test_slow_steps_drop_the_weights_unless_real_ones_are_asked_for(tmp_path, choice, are_real):
    source = """
        import _cudatriage_probe.scan.no_weights as no_weights
        no_weights.MOST_STEP_SECONDS = 0
        y[33] = 3
        for a, b in loader: step(a, b)
    """
    _, report = scanned(tmp_path, source, "--weights", choice)
    assert (listed(report), report["audit"]["real_weights"]) == ([[33]], are_real)


@pytest.mark.slow
def test_ranks_share_no_hollow_gradients(tmp_path):
    source = """
        torch.distributed.init_process_group("nccl")
        layers = [nn.Linear(8192, 8192) for _ in range(8)]
        model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Embedding(9, 8192), *layers))
        rows = [9 if n == 31 else 1 for n in range(60)]
        for ids in DataLoader(rows, 2, sampler=torch.utils.data.DistributedSampler(rows)):
            model(ids).sum().backward()
    """
    source, launcher = WITHIN_MEMORY + textwrap.dedent(source), (sys.executable, *TWO_RANKS)
    _, report = scan(tmp_path, source, "--weights", "none", launcher=launcher)
    assert (listed(report), report["audit"]["left_out"]) == ([[31]], [])


PRETRAINED = """
    import peft, transformers as tf, _cudatriage_probe.scan.loader_scan as loader_scan
    loader_scan.MOST_EXAMPLES = 0  # explaining each would take most of the time
    sizes = dict(vocab_size=300, hidden_size=128, intermediate_size=256, num_hidden_layers=1)
    sizes |= dict(num_attention_heads=2, num_key_value_heads=2)
    dense, experts = tf.LlamaConfig(**sizes), tf.MixtralConfig(**sizes)
    model = tf.AutoModelForCausalLM.from_config(dense)
    model.save_pretrained("safe")
    dense.save_pretrained("bin")
    torch.save(model.state_dict(), "bin/pytorch_model.bin")
    load = tf.AutoModelForCausalLM.from_pretrained
    quantised = load("safe", quantization_config=tf.BitsAndBytesConfig(load_in_4bit=True))
    models = [
        peft.get_peft_model(peft.prepare_model_for_kbit_training(quantised), peft.LoraConfig()),
        load("safe", device_map="auto", attn_implementation="flash_attention_2"),
        load("bin", dtype=torch.bfloat16),
        tf.AutoModelForCausalLM.from_config(experts),
        tf.AutoModelForCausalLM.from_config(experts, experts_implementation="eager"),
    ]
    for number, model in enumerate(models):
        rows = torch.randint(300, (24, 6))
        rows[12 + number, 3] = 300
        for ids in DataLoader(rows, 2): model(input_ids=ids.cuda(), labels=ids).loss.backward()
    for ids in DataLoader(rows.flip(0), 2):
        assert models[1].generate(ids, max_new_tokens=500, do_sample=True).size(1) < 10
"""


@pytest.mark.slow
def test_each_way_to_load_a_model_of_transformers(tmp_path):
    done, report = scan(tmp_path, PRETRAINED)
    assert listed(report) == [[12], [13], [14], [15], [16], [7]], done.stderr
    assert report["attempts"][0]["outcome"] == "finished" and not report["audit"]["real_weights"]
    assert any("generate" in each for each in report["audit"]["left_out"])
