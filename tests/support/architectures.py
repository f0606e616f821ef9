"""Small, unmodified torch models of many families, each with its inputs."""

from functools import partial

import torch
import transformers
from torch import nn
from torch.nn import functional as F

ENCODER = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
TEXT = dict(ENCODER, vocab_size=40, max_position_embeddings=16)
DECODER = dict(TEXT, num_attention_heads=4, num_key_value_heads=2, pad_token_id=0)
BOTH = {
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 24,
}
BOTH |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
PATCHES = {"image_size": 32, "patch_size": 8}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}


def tokens():
    ids, mask = torch.randint(3, 40, (2, 6)), torch.ones(2, 6, dtype=torch.long)
    mask[1, 4:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def pictures(labels=True):
    given = {"pixel_values": torch.randn(2, 3, 32, 32)}
    return given | {"labels": torch.arange(2)} if labels else given


def speech():
    return {"input_features": torch.randn(2, 8, 12), "labels": torch.randint(3, 40, (2, 5))}


def hugging_face(name, inputs, **settings):
    def build():
        kind = getattr(transformers, name)
        return kind(kind.config_class(**settings)), inputs()

    return build


def detr():
    backbone = transformers.ResNetConfig(**RESNET, out_features=["stage2"])
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=3, **BOTH)
    return transformers.DetrForObjectDetection(config), pictures(labels=False)


class UNet(nn.Module):
    """As in diffusion: a timestep's embedding, attention in the middle, and two ways up."""

    def __init__(self):
        super().__init__()
        self.time, self.stem = nn.Linear(8, 8), nn.Conv2d(3, 8, 3, padding=1)
        self.down = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3, 2, 1))
        self.middle = nn.MultiheadAttention(8, 2, batch_first=True)
        self.up, self.head = nn.ConvTranspose2d(16, 8, 2, 2), nn.Conv2d(16, 3, 1)

    def forward(self, x, steps):
        angles = steps[:, None] * torch.exp(-torch.arange(4) * 2.3)
        time = self.time(torch.cat([angles.cos(), angles.sin()], 1).to(x.dtype))
        top = self.stem(x) + time[:, :, None, None]
        half = self.down(top)
        low = F.max_pool2d(half, 2)
        cells = low.flatten(2).transpose(1, 2)
        low = low + self.middle(cells, cells, cells)[0].transpose(1, 2).reshape(low.shape)
        half = torch.cat([half, F.interpolate(low, scale_factor=2, mode="bilinear")], 1)
        return self.head(torch.cat([top, self.up(half)], 1))


class Detector(nn.Module):
    """A head in the style of YOLO, which decodes its boxes in place."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(12, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Mish(True))
        self.head = nn.Conv2d(12, 14, 1)

    def forward(self, x):
        x = torch.cat([x[..., i::2, j::2] for i in range(2) for j in range(2)], 1)
        kept, pooled = self.stem(x).chunk(2, 1)
        x = F.interpolate(torch.cat([kept, pooled, F.max_pool2d(pooled, 5, 1, 2)], 1), size=6)
        y = self.head(x).view(2, 2, 7, 6, 6).permute(0, 1, 3, 4, 2).contiguous().sigmoid().clone()
        grid = torch.stack(torch.meshgrid(torch.arange(6), torch.arange(6), indexing="ij"), -1)
        y[..., :2] = (y[..., :2] * 2 - 0.5 + grid) * 4
        y[..., 2:4] *= 3
        y = y.view(2, -1, 7)
        scores, places = y[..., 4:].amax(-1).topk(5)
        return y.gather(1, places[..., None].expand(-1, -1, 7)), scores


class Audio(nn.Sequential):
    def __init__(self):
        convolution = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3, dilation=2))
        front = convolution, nn.BatchNorm1d(6), nn.GLU(1), nn.MaxPool1d(2), nn.PReLU(3)
        super().__init__(*front, nn.ConvTranspose1d(3, 3, 4, 2), nn.AdaptiveAvgPool1d(5))


def mobilenet_v3():
    import paddle

    from support import ports

    stock = paddle.vision.models.mobilenet_v3_small(scale=0.25, num_classes=5)
    return ports.mobilenet_v3(stock), {"input": torch.randn(2, 3, 48, 48)}


def transformer():
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    given = {"src": torch.randn(2, 5, 8), "tgt": torch.randn(2, 4, 8)}
    given |= {"tgt_mask": nn.Transformer.generate_square_subsequent_mask(4)}
    given |= {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    return nn.Transformer(8, 2, 1, 1, 12, batch_first=True), given


def recurrent(kind):
    return kind(4, 6, 2, bidirectional=True, batch_first=True), {"input": torch.randn(2, 3, 4)}


text = partial(hugging_face, inputs=tokens)
vision = partial(hugging_face, inputs=pictures)
MAIN = {
    "ResNet": vision("ResNetForImageClassification", **RESNET),
    "MobileNetV3": mobilenet_v3,
    "ConvNeXt": vision(
        "ConvNextForImageClassification", num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]
    ),
    "U-Net": lambda: (UNet(), {"x": torch.randn(2, 3, 8, 8), "steps": torch.tensor([9, 500])}),
    "ViT": vision("ViTForImageClassification", **ENCODER, **PATCHES),
    "BERT": text("BertForMaskedLM", **TEXT),
    "GPT-2": text("GPT2LMHeadModel", n_embd=16, n_layer=1, n_head=2, vocab_size=40),
    "Llama": text("LlamaForCausalLM", **DECODER),
}
OTHERS = {
    "T5": text(
        "T5ForConditionalGeneration",
        d_model=16,
        d_kv=8,
        d_ff=24,
        num_layers=1,
        num_heads=2,
        vocab_size=40,
        decoder_start_token_id=0,
    ),
    "Swin": vision(
        "SwinForImageClassification",
        image_size=32,
        embed_dim=8,
        depths=[2, 1],
        num_heads=[2, 2],
        window_size=4,
    ),
    "DETR": detr,
    "Whisper": hugging_face(
        "WhisperForConditionalGeneration",
        speech,
        **dict(BOTH, vocab_size=40, num_mel_bins=8, max_source_positions=6),
        pad_token_id=0,
        decoder_start_token_id=1,
    ),
    "Mistral": text("MistralForCausalLM", **DECODER, sliding_window=3),
    "Mixtral": text("MixtralForCausalLM", **DECODER, num_local_experts=4),
    "EfficientNet": vision(
        "EfficientNetForImageClassification",
        width_coefficient=0.1,
        depth_coefficient=0.1,
        hidden_dim=128,
        image_size=32,
    ),
    "A YOLO-like head": lambda: (Detector(), {"x": torch.randn(2, 3, 16, 16)}),
    "1-d convolutions": lambda: (Audio(), {"input": torch.randn(2, 4, 20)}),
    "nn.Transformer": transformer,
    "nn.LSTM": partial(recurrent, nn.LSTM),
    "nn.GRU": partial(recurrent, nn.GRU),
}
