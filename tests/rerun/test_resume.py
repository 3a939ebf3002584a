"""`--resume` takes the crashed run's checkpoint, and gives it to that training alone."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import environment, run_script, write_script

pytestmark = pytest.mark.slow

LIGHTNING = """
import lightning as L, torch
from lightning.pytorch.callbacks import ModelCheckpoint

class Net(L.LightningModule):
    def __init__(self, width=2):
        super().__init__()
        self.layer, self.steps = torch.nn.Linear(2, width), 0
    def training_step(self, x):
        self.steps += 1
        self.log("val/loss", 1.0)
        return self.layer(x).sum()
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)

def fit(epochs, width=2, own=None, **saving):
    net = Net(width)
    trainer = L.Trainer(
        accelerator="cpu", max_epochs=epochs, enable_progress_bar=False, logger=False,
        enable_model_summary=False, callbacks=[ModelCheckpoint(**saving)],
    )
    trainer.ckpt_path = own
    trainer.fit(net, torch.utils.data.DataLoader(torch.ones(4, 2), 2))
    print("steps", net.steps)
"""


def steps(done):
    return [int(line.split()[1]) for line in done.stdout.splitlines() if line.startswith("steps")]


def test_lightning_resumes_one_fit_from_the_newest_checkpoint_that_fits(tmp_path):
    earlier = """
fit(1, dirpath="own", filename="one")
fit(2, dirpath="a", filename="{val/loss}")
fit(3, dirpath="a", filename="weights", save_weights_only=True)
fit(3, width=5, dirpath="a", filename="other")
fit(4, dirpath="finished")
"""
    script = write_script(tmp_path, LIGHTNING + earlier, "earlier.py")
    subprocess.run([sys.executable, script], cwd=tmp_path, env=environment(), check=True)
    now = """
fit(4, dirpath="a"); fit(4, dirpath="a"); fit(4, dirpath="finished")
fit(4, own="own/one.ckpt", dirpath="b")
"""
    done, report = run_script(tmp_path, LIGHTNING + now, "--resume")
    assert steps(done) == [4, 8, 8, 6], done.stderr
    assert "no check failed from its checkpoint on" in report["verdict"]


def test_trainer_takes_the_newest_checkpoint_and_not_the_highest(tmp_path):
    source = """
        import sys, torch, transformers as T
        class Net(torch.nn.Linear):
            steps = 0
            def forward(self, x):
                self.steps += 1
                return {"loss": super().forward(x).sum()}
        net = Net(2, 2)
        args = T.TrainingArguments(
            "out", report_to="none", use_cpu=True, max_steps=12, save_steps=4, disable_tqdm=True,
        )
        T.Trainer(net, args, train_dataset=[{"x": torch.ones(2)}] * 200).train()
        print("steps", net.steps)
    """
    script = write_script(tmp_path, source)
    subprocess.run([sys.executable, script], cwd=tmp_path, env=environment(), check=True)
    state = tmp_path / "out/checkpoint-12/trainer_state.json"
    assert json.loads(state.read_text())["global_step"] == 12
    os.utime(state, (1e9, 1e9))
    done, _ = run_script(tmp_path, source, "--resume")
    assert steps(done) == [4], done.stderr
