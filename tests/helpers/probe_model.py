"""A small Llama with faults of our own, added to real sglang by a patch."""

import textwrap

from tests.helpers import models
from tests.helpers.repos import write_files

CONFIG = {**models.LLAMA, "num_hidden_layers": 1, "architectures": ["ProbeForCausalLM"]}
_MODEL = """\
import torch
from sglang.srt.models.llama import LlamaForCausalLM
{top}

class Step(torch.nn.Module):
    def forward(self, x, batch):
{step}

class ProbeForCausalLM(LlamaForCausalLM):
    def __init__(self, config, quant_config=None, prefix=""):
        super().__init__(config, quant_config, prefix)
        self.step = Step()

    def forward(self, input_ids, positions, forward_batch):
        result = super().forward(input_ids, positions, forward_batch)
        self.step(torch.empty(len(input_ids), 256, dtype=torch.bfloat16, device="cuda"), forward_batch)
        return result

EntryClass = ProbeForCausalLM
"""


def add_to(workspace, step, top=""):
    """`step` runs at the end of each pass, with its activations `x` and its `batch`. Returns the patches' folder."""
    text = _MODEL.format(top=textwrap.dedent(top), step=textwrap.indent(textwrap.dedent(step).strip(), " " * 8))
    lines = text.splitlines(keepends=True)
    header = f"--- /dev/null\n+++ b/python/sglang/srt/models/probe.py\n@@ -0,0 +1,{len(lines)} @@\n"
    write_files(workspace, {"patches/probe/0001-probe.patch": header + "".join(f"+{line}" for line in lines)})
    return "patches/probe"
