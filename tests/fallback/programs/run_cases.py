"""`run_cases.py FILE`: runs FILE's `case_*` functions under the fallback.

It writes outcome-PID.json: each case's traceback (null if it passed), and the changes noted.
Like the probe, this has to run on Python 3.7 with nothing installed but torch.
"""

import json
import os
import runpy
import sys
import traceback
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3] / "cudatriage"))
from probe import cpu_fallback as fallback, torch_compat

changes = []
fallback.install(changes.append, is_old_torch=torch_compat.VERSION < (2, 1))
failures = {}
for name, case in runpy.run_path(sys.argv[1], {"fallback": fallback, "changes": changes}).items():
    if name.startswith("case_"):
        try:
            case()
            failures[name] = None
        except Exception:
            failures[name] = traceback.format_exc()
outcome = json.dumps({"failures": failures, "changes": changes})
Path(f"outcome-{os.getpid()}.json").write_text(outcome)
