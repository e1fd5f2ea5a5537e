import json
import sys
from pathlib import Path

from . import describe, shards

job = json.loads(Path(sys.argv[1]).read_bytes())
if job["task"] == "describe":
    Path(job["answer"]).write_text(json.dumps(describe.quark(job["schemes"])))
else:
    shards.quantize_all(job)
