"""The tensors of a Mamba-2 block, which the tiny Granite 4 and Nemotron-H share."""

from typing import NamedTuple

import numpy as np

GGUF_NAMES = {"in_proj": "ssm_in", "conv1d": "ssm_conv1d", "dt_bias": "ssm_dt.bias", "A_log": "ssm_a", "D": "ssm_d"}
GGUF_NAMES |= {"norm": "ssm_norm", "out_proj": "ssm_out"}


class TinyMamba(NamedTuple):
    heads: int
    head_size: int
    state_size: int
    groups: int
    taps: int
    conv_bias: bool
    linear_bias: bool

    def shapes(self, at, width):
        inner = self.heads * self.head_size
        convolved = inner + 2 * self.groups * self.state_size
        for name, shape, biased in [
            ("in_proj", (inner + convolved + self.heads, width), self.linear_bias),
            ("conv1d", (convolved, 1, self.taps), self.conv_bias),
            ("norm", (inner,), False),
            ("out_proj", (width, inner), self.linear_bias),
        ]:
            yield f"{at}{name}.weight", shape
            if biased:
                yield f"{at}{name}.bias", shape[:1]
        yield from ((at + name, (self.heads,)) for name in ("dt_bias", "A_log", "D"))

    def gguf_keys(self):
        return {
            "ssm.conv_kernel": self.taps,
            "ssm.state_size": self.state_size,
            "ssm.group_count": self.groups,
            "ssm.inner_size": self.heads * self.head_size,
            "ssm.time_step_rank": self.heads,
        }

    def gguf_tensor(self, name, values):
        """The name and values in a GGUF, from those within the block's module."""
        module, dot, ending = name.partition(".")
        if module in ("A_log", "D"):
            values = (-np.exp(values) if module == "A_log" else values)[:, None]
        else:
            values = values.reshape(self.groups, -1) if module == "norm" else values.squeeze()
        return GGUF_NAMES[module] + dot + ending, values
