"""Small parts of models, of the kinds that projects run under torch.compile. Each takes [batch, length, WIDTH]."""

import torch
from torch import nn
from torch.nn import functional

WIDTH = 128


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)

    def forward(self, x):
        return self.function(x, self.weight)


def rms_norm(x, weight):
    return x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6).to(x.dtype) * weight[0]


def swiglu(x, weight):
    return (functional.silu(x @ weight) * (x @ weight.T)) @ weight


def rotary(x, weight):
    steps = torch.arange(x.shape[1], device=x.device)[:, None] * 0.9 ** torch.arange(WIDTH // 2, device=x.device)
    left, right = (x @ weight).chunk(2, -1)
    cos, sin = steps.cos().to(x.dtype), steps.sin().to(x.dtype)
    return torch.cat([left * cos - right * sin, right * cos + left * sin], -1)


def causal_attention(x, weight):
    later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
    return ((x @ weight @ x.mT) / WIDTH).masked_fill(later, -torch.inf).softmax(-1) @ x


def linear_attention(x, weight):
    keys = functional.elu(x @ weight) + 1
    return (keys * x).cumsum(1) / keys.cumsum(1)


def cross_entropy(x, weight):
    labels = torch.arange(x.shape[0] * x.shape[1], device=x.device) % WIDTH
    return functional.cross_entropy((x @ weight).flatten(0, 1), labels, reduction="none", label_smoothing=0.1)


def divergence(x, weight):
    return functional.kl_div((x @ weight).log_softmax(-1), x.log_softmax(-1), reduction="none", log_target=True)


def experts(x, weight):
    gates = (x @ weight[:, :3]).softmax(-1)
    return sum(gates[..., n, None] * functional.gelu(x @ weight.roll(n, 0)) for n in range(3))


def patches(x, weight):
    image = functional.interpolate((x @ weight)[:, None], scale_factor=2, mode="bilinear")
    return functional.avg_pool2d(image.tanh(), 3, 2)


class Convolution(nn.Sequential):
    def __init__(self, norm):
        super().__init__(nn.Conv1d(WIDTH, WIDTH, 3, padding=1), norm, nn.GELU(), nn.Conv1d(WIDTH, WIDTH, 1))

    def forward(self, x):
        return super().forward(x.mT).mT + x


def encoder(*, norm_first):
    return nn.TransformerEncoderLayer(WIDTH, 4, 256, 0.0, "gelu", batch_first=True, norm_first=norm_first)


FUNCTIONS = [rms_norm, swiglu, rotary, causal_attention, linear_attention, cross_entropy, divergence, experts, patches]
BLOCKS = {
    **{function.__name__: lambda function=function: Function(function) for function in FUNCTIONS},
    "mlp": lambda: nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 512), nn.GELU(), nn.Linear(512, WIDTH)),
    "group_norm": lambda: Convolution(nn.GroupNorm(8, WIDTH)),
    "batch_norm": lambda: Convolution(nn.BatchNorm1d(WIDTH)),
    "encoder": lambda: encoder(norm_first=False),
    "pre_norm_encoder": lambda: encoder(norm_first=True),
}
