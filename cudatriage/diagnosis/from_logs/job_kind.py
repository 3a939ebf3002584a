"""What a traceback says about how the job was started: as a script, a test or a server."""

import re
from collections.abc import Sequence

from cudatriage.probe.protocol.pinpoint import Frame

_SERVER = re.compile(
    r"(?:^|/)(?:flask|gradio|starlette|fastapi|streamlit|bentoml|litserve|ray/serve|ComfyUI"
    r"|stable-diffusion-webui[\w-]*)/|ts/(?:service|model_service_worker)\.py"
)
_TEST_FILE = re.compile(r"(?:^|[/\\])(?:test_?\w*|\w+_test)\.py$")


def is_served(frames: Sequence[Frame]) -> bool:
    """Whether a web framework called the code that failed."""
    return any(_SERVER.search(frame.file.replace("\\", "/")) for frame in frames)


def script_of(frames: Sequence[Frame]) -> str | None:
    """The file that Python was given, where the traceback starts in it."""
    if any(frame.function == "_run_module_as_main" for frame in frames):
        return None  # a module of a package may not run as a file
    outermost = next((frame for frame in frames if frame.user), None)
    if outermost is None or outermost.function != "<module>":
        return None
    return outermost.file if outermost.file.endswith(".py") and outermost.file[0] != "-" else None


def failing_test(frames: Sequence[Frame]) -> tuple[str, str] | None:
    """The file and function of the test that a runner called."""
    outermost = next((frame for frame in frames if frame.user), None)
    if outermost and outermost.function and outermost.function.startswith("test"):
        return (outermost.file, outermost.function) if _TEST_FILE.search(outermost.file) else None
    return None
