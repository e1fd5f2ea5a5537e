import json
import sys
from pathlib import Path

from . import describe, shards

job = json.loads(Path(sys.argv[1]).read_bytes())
if job["task"] == "describe":  # sorted as the cache keeps it, so that a first run writes the same config as later ones
    Path(job["answer"]).write_text(json.dumps(describe.quark(job["schemes"]), sort_keys=True))
else:
    shards.quantize_all(job)
