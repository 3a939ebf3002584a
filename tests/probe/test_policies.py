"""A check, a policy and an investigation, each without the others."""

from tests.probe.jobs import probe


def test_a_violation_can_be_investigated_after_its_frames_are_gone(tmp_path):
    source = """
        from cudatriage.probe.installation import installation
        from cudatriage.probe.explain.investigation import investigate
        from cudatriage.probe.sessions.session import JobProcess, Session

        class Keep(Session):
            def policy_for(self, call, stack):
                return self

            def investigates(self, requirement):
                return True

            def handle(self, violation):
                kept.append(violation)
                return violation.requirement.tensor.clamp(0, 4)

        class Net(nn.Module):
            def forward(self, labels):
                return F.cross_entropy(torch.zeros(len(labels), 5), labels)  # site

        def train():
            net = Net()
            for (y,) in DataLoader(TensorDataset(torch.tensor([0, 1, 2, 3, 4, 9])), 3):
                net(y)

        kept = []
        installation.attach(Keep(JobProcess(None, print, host_is_device=True)))
        train()
        (violation,) = kept
        found = investigate(violation, installation.history, print, None).finding().pinpoint
        with open(__file__ + ".out", "w") as out:
            print(found.variable, found.index, found.value, found.sample, file=out)
        assert found.site.code.endswith("# site")
    """
    job = probe(tmp_path, source)
    assert job.script.with_suffix(".py.out").read_text() == "labels (2,) 9 5\n"


def test_this_torch_has_every_private_name_that_we_use():
    from cudatriage.probe import torch_compat

    names = {name: value for name, value in vars(torch_compat).items() if name[0] != "_"}
    missing = {name for name, value in names.items() if value is None}
    for name, value in names.items():
        if (
            isinstance(value, tuple)
            and not isinstance(value[0], (str, int))
            and not hasattr(*value)
        ):
            missing.add(name)
    assert missing == set()
