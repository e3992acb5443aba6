"""`timm/NAME`: a model of the timm library. Only `download_weights` uses the network."""

import difflib
import math
from typing import Any

import timm
from timm.layers import resample_abs_pos_embed
from timm.models import PretrainedCfg, VisionTransformer
from torch import Tensor, nn

from tuner.core.input_spec import BackboneSpec
from tuner.errors import BadInput, Unfinished
from tuner.redaction import format_one_line


def describe_model(name: str, image_size: int | None) -> BackboneSpec:
    config = _get_config(name)
    return BackboneSpec(
        image_size=image_size or config.input_size[-1], mean=list(config.mean), std=list(config.std)
    )


def get_tagged_name(name: str) -> str:
    """Return `name` with the tag of its weights, since a release of timm can change the default."""
    architecture, tag = name.partition(".")[0], _get_config(name).tag
    return f"{architecture}.{tag}" if tag else architecture


def create_model(name: str, image_size: int | None, pretrained: bool = False) -> nn.Module:
    """The model has no classifier, and returns pooled features."""
    size_options: dict[str, Any] = {}
    if _get_config(name).fixed_input_size:
        size_options["img_size"] = image_size
    return timm.create_model(name, pretrained=pretrained, num_classes=0, **size_options)


def download_weights(name: str, image_size: int | None) -> dict[str, Tensor]:
    """timm caches the file, and resamples position embeddings for `image_size`."""
    config = _get_config(name)
    if not config.has_weights:
        raise BadInput(
            f"model.pretrained: timm has no weights for {name}. Set it to false, or give a "
            "checkpoint in model.weights."
        )
    try:
        return create_model(name, image_size, pretrained=True).state_dict()
    except Exception as error:  # The hub's client, httpx and safetensors have no common base class.
        raise Unfinished(
            f"model.name: could not download the weights of timm/{name} from "
            f"{config.hf_hub_id or config.url} ({format_one_line(error, 200)}). Check the "
            "connection, or download the file elsewhere and give it in model.weights."
        ) from None


def resize_position_embedding(checkpoint: dict[str, Tensor], model: nn.Module) -> None:
    """Adapt a ViT's checkpoint to the image size of `model`, as timm does for its own weights."""
    embedding = checkpoint.get("pos_embed")
    if not isinstance(model, VisionTransformer) or embedding is None or embedding.ndim != 3:
        return
    prefix_count = 0 if model.no_embed_class else model.num_prefix_tokens
    patch_count = max(0, embedding.shape[1] - prefix_count)
    if math.isqrt(patch_count) ** 2 == patch_count:
        checkpoint["pos_embed"] = resample_abs_pos_embed(
            embedding, list(model.patch_embed.grid_size), num_prefix_tokens=prefix_count
        )


def _get_config(name: str) -> PretrainedCfg:
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        matches = difflib.get_close_matches(architecture, timm.list_models(), n=1)
        suggestion = f"Did you mean 'timm/{matches[0]}'? " if matches else ""
        raise BadInput(
            f"model.name: timm {timm.__version__} has no model '{architecture}'. {suggestion}"
            "timm.list_models() lists them."
        )
    try:
        return timm.get_pretrained_cfg(name) or PretrainedCfg()
    except RuntimeError:
        tagged_names = timm.list_models(f"{architecture}.*", include_tags=True)
        raise BadInput(
            f"model.name: timm's {architecture} has no weights with the tag '{tag}'. "
            f"Choose from: {', '.join(f'timm/{each}' for each in tagged_names)}."
        ) from None
