"""Reads what a log says of the job: its software, settings, command, age and last checkpoint."""

import re
import shlex
from collections.abc import Iterator

_VERSION = r"\d{1,2}\.\d{1,3}(?:\.\d{1,3})?"
_IS = r"(?: [Vv]ersion)?['\"]?(?::? {1,20}|==?|-)v?['\"]?"
# Each pattern opens with a literal, which lets the search skip through the text quickly.
_ENVIRONMENT = (
    (
        "torch",
        rf"orch(?:(?<=\b[Pp]y[Tt]orch)|(?<=\b[Tt]orch)){_IS}({_VERSION}(?:\+[\w.]{{1,20}})?)",
    ),
    ("cuda", rf"CUDA(?: used to build PyTorch| [Rr]untime)?{_IS}({_VERSION})"),
    ("rocm", rf"ROC[Mm]{_IS}({_VERSION})"),
    ("cudnn", rf"cuDNN{_IS}({_VERSION}|\d{{4,5}})"),
    ("nccl", rf"NCCL version ({_VERSION})"),
    ("driver", r"river [Vv]ersion: (\d{3}\.[\d.]{1,10})"),
    ("gpu", r"(NVIDIA (?:GeForce )?(?:[RG]TX |[A-Z]{1,2})[A-Z]?\d{1,4}[\w-]{0,20}(?: Ti)?)"),
    ("gpu", r"(Tesla [A-Z]\d{1,3}[\w-]{0,20})"),
    ("gpu", r"(AMD (?:Instinct MI\d+\w?|Radeon RX \d+(?: XTX?)?))"),
    ("python", rf"Python{_IS}([23]\.\d{{1,2}}\.\d{{1,2}})"),
    ("python", r"lib(?:64)?/python([23]\.\d{1,2})/"),
    ("transformers", rf"transformers{_IS}({_VERSION})"),
)
# Other evidence of what the job runs on, for logs that name no version.
_TRACES = (
    (
        "torch",
        "1.x or older",
        r"src[/\\]THC|THCudaCheck|torch[/\\]tensor\.py|cuda runtime error \(",
    ),
    ("framework", "MXNet", r"mxnet|MXNet"),
    ("framework", "PaddlePaddle", r"paddle/(?:phi|fluid)/"),
    ("framework", "TensorFlow", r"tensorflow\.python\.framework"),
)
_TRACE_WORDS = ("THC", "tensor.py", "cuda runtime", "mxnet", "MXNet", "tensorflow.py", "paddle/")
VARIABLES = """
    CUDA_LAUNCH_BLOCKING CUDA_VISIBLE_DEVICES AMD_SERIALIZE_KERNEL HIP_VISIBLE_DEVICES
    PYTORCH_CUDA_ALLOC_CONF PYTORCH_ALLOC_CONF TORCH_USE_CUDA_DSA WORLD_SIZE NCCL_DEBUG
    NCCL_P2P_DISABLE NCCL_IB_DISABLE TORCH_NCCL_NAN_CHECK TORCHDYNAMO_DISABLE
    VLLM_ALLOW_LONG_MAX_MODEL_LEN
""".split()
# A setting stands at the start of a line or command. Error messages merely suggest the same text.
_SETTING = r"""(?x)(?:^|[$#>+!]\ ?|\bexport\ |\benv:?\ |\bset\ |environ\[['"])
    (?:[A-Z_0-9]+=\S*\ +)*$"""
_NEXT_WORD = r"[A-Z_]+=|\S*python|torchrun|accelerate|deepspeed"
_VALUE = rf"""(?:['"]\])? ?[=:] ?['"]?([\w:,.-]{{1,80}})(?=['"]|[ \t\\]*$| +(?:{_NEXT_WORD}))"""
_COMMAND = re.compile(
    r"^(?:[^\n]{0,120}?[$#>] ?|[+!] ?)?(?:[A-Z_0-9]{1,40}=\S{0,200} ){0,8}"
    r"((?:python[\d.]{0,5}|torchrun|deepspeed|accelerate launch) [^\n]{1,1000})"
)


_PAIR = re.compile(r"""\w['"]?(?:=|: )""")
_ONLY_A_SETTING = re.compile(
    r"""(?:=|: )(?:[Tt]rue|[Ff]alse|None|null)\b"""
    r"""|(?:_(?:interval|dir|path|every|workers|epochs)|seed)['"]?[=:]"""
)
_ELAPSED = re.compile(r"\[(?:(\d{1,4}):)?(\d\d):(\d\d)[<,]")
_CHECKPOINT = re.compile(
    r"(?:[\w./=-]{0,150}checkpoint-\d{1,12}|[\w./=-]{1,150}\.(?:ckpt|pth|pt))\b"
)
_SAVES = re.compile(r"(?i)\bsav(?:ing|ed)\b[^\n]{0,300}")


def read_environment(text: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, pattern in _ENVIRONMENT:
        if name not in found and (match := re.search(pattern, text)):
            found[name] = match[1]
    if any(word in text for word in _TRACE_WORDS):
        for name, value, pattern in _TRACES:
            if name not in found and re.search(pattern, text):
                found[name] = value
    return found


def read_variables(text: str) -> dict[str, str]:
    """Only names on the list are taken, since any other may hold a secret."""
    return {name: value for name in VARIABLES if name in text for value in _settings(name, text)}


def _settings(name: str, text: str) -> Iterator[str]:
    for match in re.finditer(name + _VALUE, text, re.MULTILINE):
        before = text[max(0, match.start() - 200) : match.start()].rpartition("\n")[2]
        if re.search(_SETTING, before):
            yield match[1]


def read_command(text: str) -> tuple[str, ...]:
    """The last training command that the log echoes, up to any pipe or redirection."""
    for line in reversed(text.split("\n")):
        if ".py" not in line and " -m " not in line:
            continue
        if match := _COMMAND.match(line):
            try:
                command = re.split(r" (?:\d?>|[|&;#])", match[1])[0]
                # Before a letter or a digit, a backslash is part of a Windows path.
                return tuple(shlex.split(re.sub(r"(?<!\\)\\(?=\w)", r"\\\\", command)))
            except ValueError:
                continue
    return ()


def lists_settings(line: str) -> bool:
    """Tells a dump of the job's configuration from a line of its metrics.

    Both are rows of names and values, but only settings hold switches, paths and intervals.
    """
    if len(line) < 100 or len(_ONLY_A_SETTING.findall(line, 0, 4000)) < 2:
        return False
    return len(_PAIR.findall(line, 0, 4000)) >= 6


def seconds_in(progress_line: str) -> int | None:
    """Reads the time spent from a tqdm bar. It is a lower bound if the bar restarts each epoch."""
    found = _ELAPSED.search(progress_line[:600])
    return found and int(found[1] or 0) * 3600 + int(found[2]) * 60 + int(found[3])


def last_checkpoint(text: str) -> str | None:
    lines = reversed(_SAVES.findall(text)) if "aving" in text or "aved" in text else ()
    return next((found[0] for line in lines if (found := _CHECKPOINT.search(line))), None)
