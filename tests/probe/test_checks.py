import asyncio
import dataclasses
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F

import cudatriage
from cudatriage import DeviceAssertError, Requirement, guard, register_check
from cudatriage.probe.checks.checker import check_call
from cudatriage.probe.checks.violation import Call
from cudatriage.probe.installation import installation
from cudatriage.probe.protocol.pinpoint import Frame
from tests.probe.op_cases import BAD, NAMES, VALID, outcome

TABLE, PAST_THE_END = torch.zeros(4, 2), torch.tensor([0, 4])


def caught(action):
    with pytest.raises(DeviceAssertError) as error, guard():
        action()
    return error.value


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("expression", BAD)
def test_a_bad_input_is_named(expression, mode):
    with mode():
        assert outcome(cudatriage, expression) == BAD[expression]


@pytest.mark.parametrize("expression", VALID)
def test_a_valid_input_gives_what_it_gives_unguarded(expression):
    torch.manual_seed(0)
    plain = eval(expression, NAMES)
    torch.manual_seed(0)
    with guard():
        guarded = eval(expression, NAMES)
    torch.testing.assert_close(guarded, plain, rtol=0, atol=0)


def test_the_message_is_one_line_with_value_and_bound():
    labels = torch.tensor([1, 12])
    error = caught(lambda: F.cross_entropy(torch.zeros(2, 10), labels))
    assert str(error) == "labels[1] is 12, but cross_entropy needs 0 to 9"
    assert isinstance(error, RuntimeError)
    assert pickle.loads(pickle.dumps(error)).pinpoint == error.pinpoint


def test_torch_speaks_for_itself_once_the_last_guard_has_closed():
    with guard():
        with guard():
            pass
        with pytest.raises(DeviceAssertError):
            TABLE[PAST_THE_END]
    with pytest.raises(IndexError):
        TABLE[PAST_THE_END]


def test_the_decorator_covers_bodies_that_run_later():
    @guard()
    async def handler():
        await asyncio.sleep(0)
        return TABLE[PAST_THE_END]

    @guard()
    def tokens():
        yield TABLE[PAST_THE_END]

    @guard()
    async def stream():
        yield TABLE[PAST_THE_END]

    async def drain():
        return [item async for item in stream()]

    for action in (
        lambda: asyncio.run(handler()),
        lambda: list(tokens()),
        lambda: asyncio.run(drain()),
    ):
        with pytest.raises(DeviceAssertError):
            action()


def test_an_error_that_torch_raises_on_the_host_is_left_alone():
    with guard(), pytest.raises(RuntimeError, match="scalar types") as error:
        F.embedding(torch.tensor([9.0]), TABLE)
    assert not isinstance(error.value, DeviceAssertError)


def test_other_threads_are_covered():
    errors = []

    def work():
        try:
            TABLE[PAST_THE_END]
        except Exception as error:
            errors.append(error)

    with guard():
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert [error.pinpoint["value"] for error in errors] == [4]


def test_backward_is_covered():
    class Lookup(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad[PAST_THE_END]

    loss = Lookup.apply(torch.zeros(2, requires_grad=True)).sum()
    assert caught(loss.backward).pinpoint["site"]["function"] == "backward"


def test_autocast_is_covered():
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert caught(lambda: F.cross_entropy(TABLE[:2], PAST_THE_END)).pinpoint["limit"] == 2


def test_tensor_subclasses_are_covered_and_keep_their_class():
    class Labels(torch.Tensor):
        pass

    assert caught(lambda: TABLE[PAST_THE_END.as_subclass(Labels)]).pinpoint["value"] == 4
    with guard():
        assert type(F.one_hot(PAST_THE_END.as_subclass(Labels))) is Labels


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_covered():
    scripted = torch.jit.CompilationUnit("def pick(t, i):\n    return t.index_select(0, i)\n").pick
    with guard(), pytest.raises(RuntimeError, match="is 4, but index_select needs 0 to 3"):
        scripted(TABLE, PAST_THE_END)


def test_compiled_code_still_compiles_and_agrees():
    def loss(logits, labels):
        return F.cross_entropy(logits, labels) + F.one_hot(labels, 2).sum()

    arguments = torch.randn(2, 2), torch.tensor([1, 0])
    with guard():
        compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)(*arguments)
    torch.testing.assert_close(compiled, loss(*arguments))


def test_a_custom_op_gets_a_check():
    @torch.library.custom_op("cudatriage_tests::lookup", mutates_args=())
    def lookup(table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return table[ids % len(table)]

    def rule(args):
        yield Requirement.index("ids", args.ids, limit=len(args.table))

    register_check(torch.ops.cudatriage_tests.lookup, rule)
    assert lookup(TABLE, PAST_THE_END).shape == (2, 2)
    assert str(caught(lambda: lookup(TABLE, PAST_THE_END))).endswith("lookup needs 0 to 3")


def test_a_requirement_cannot_be_changed():
    need = Requirement.index("ids", PAST_THE_END, limit=4)
    with pytest.raises(dataclasses.FrozenInstanceError):
        need.high = 9
    assert (need.bad.tolist(), need.is_plain_range) == ([False, True], True)
    assert need.on(torch.tensor([-1, 3])).bad.tolist() == [True, False]
    own = Requirement(argument="ids", tensor=PAST_THE_END, bad=PAST_THE_END == 0, needs="no 0")
    assert (own.bad.tolist(), own.is_plain_range) == ([True, False], False)


@pytest.mark.parametrize("line", [None, Frame("model.py", 12, "forward", "rows = lookup(ids)")])
def test_a_call_that_is_no_torch_op_is_checked(line):
    """A kernel's launch is on the job's stack, and a compiled graph's node knows its own line."""

    def rule(args, kwargs):
        return [Requirement.index("ids", kwargs["ids"], limit=len(args[0]))]

    def launch():
        call = Call("lookup_kernel", (TABLE,), {"ids": PAST_THE_END}, user_frame=line)
        check_call(call, rule, installation.enforcement_for(on_device=False), on_device=False)

    found = caught(launch).pinpoint
    assert [found[key] for key in ("op", "index", "value", "limit")] == ["lookup_kernel", [1], 4, 4]
    assert found["site"]["function"] == ("forward" if line else "launch")


def test_a_check_that_fails_lets_the_op_through():
    @torch.library.custom_op("cudatriage_tests::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    register_check("cudatriage_tests::double", lambda args: args.misspelt)
    with guard():
        assert double(torch.ones(())) == 2


def test_an_unknown_op_is_refused():
    with pytest.raises(ValueError, match="no op 'nowhere::nothing'"):
        register_check("nowhere::nothing", list)
