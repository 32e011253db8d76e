"""The towers: each an encoder, and a projector to the language model's width."""

import inspect
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoConfig, AutoModel, PreTrainedModel

from workflow_lib.batching.generator import Batch
from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.loading import ModelLoader
from workflow_lib.models.packing import build_model_inputs
from workflow_lib.models.settings import VISION_SUBFOLDER
from workflow_lib.models.towers import TOWERS_MODULE_NAME
from workflow_lib.models.towers.inputs import FEATURES_PER_SCALAR, NUM_PATCH_STATS


def build_mlp(in_features: int, hidden_features: int, out_features: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(in_features, hidden_features), nn.GELU(), nn.Linear(hidden_features, out_features))


def _to_module_dtype(values: Tensor, module: nn.Module) -> Tensor:
    return values.to(next(module.parameters()).dtype)


class ImageTower(nn.Module):
    def __init__(self, tower_config: Mapping[str, Any], hidden_size: int, weights_dir: Path | None) -> None:
        super().__init__()
        config = AutoConfig.for_model(**tower_config["config"])
        whole = (
            ModelLoader(weights_dir).load_pretrained(AutoModel, config)
            if weights_dir
            else AutoModel.from_config(config)
        )
        encoder: Any = whole.vision_model if hasattr(config, "vision_config") else whole
        self.encoder: Any = encoder.float()
        if "pixel_values" not in (accepted := inspect.signature(encoder.forward).parameters):
            raise ShardlineError(f"task.image.model: '{config.model_type}' takes no images. Choose a vision model.")
        config = getattr(config, "vision_config", config)
        resizes = tower_config["size"] and tower_config["size"] != getattr(config, "image_size", None)
        self._forward_kwargs = (
            {"interpolate_pos_encoding": True} if resizes and "interpolate_pos_encoding" in accepted else {}
        )
        features = getattr(config, "hidden_size", None) or config.hidden_sizes[-1]
        self.projector = nn.Sequential(nn.LayerNorm(features), *build_mlp(features, hidden_size, hidden_size))

    def train(self, mode: bool = True) -> Self:
        """A batch's own statistics would make the result depend on which samples share a rank."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self

    def forward(self, pixels: Tensor, tokens: int) -> Tensor:
        grid = self.encoder(pixel_values=_to_module_dtype(pixels, self.projector), **self._forward_kwargs)[0]
        if grid.ndim == 3:  # a transformer's patches, after any class and register tokens
            side = math.isqrt(grid.shape[1])
            grid = grid[:, -(side**2) :].mT.unflatten(2, (side, side))
        pooled = functional.adaptive_avg_pool2d(grid, math.isqrt(tokens)).flatten(2).mT.flatten(0, 1)
        return self.projector(pooled)  # type: ignore[no-any-return]


class _ResidualBlock(nn.Module):
    def __init__(self, width: int, message_passing: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.update = build_mlp(width * (3 if message_passing else 1), 2 * width, width)

    def forward(self, states: Tensor, edges: Tensor | None) -> Tensor:
        seen = [own := self.norm(states)]
        for source, target in () if edges is None else (edges.T, edges.T.flip(0)):
            # Over the root of the degree: a sum would blow up at a hub, and a mean could not count.
            degree = torch.bincount(target, minlength=len(own)).clamp(min=1).to(own.dtype)
            seen.append(torch.zeros_like(own).index_add(0, target, own[source]) * degree.rsqrt()[:, None])
        return states + self.update(torch.cat(seen, dim=1))  # type: ignore[no-any-return]


class _FeatureEncoder(nn.Module):
    def __init__(self, features: int, width: int, layers: int, message_passing: bool) -> None:
        super().__init__()
        self.embed = nn.Linear(features, width)
        self.layers = nn.ModuleList(_ResidualBlock(width, message_passing) for _ in range(layers))

    def forward(self, features: Tensor, edges: Tensor | None) -> Tensor:
        states: Tensor = self.embed(_to_module_dtype(features, self))
        for layer in self.layers:
            states = layer(states, edges)
        return states


class FeatureTower(nn.Module):
    """For a series' patches, or a graph's nodes."""

    def __init__(self, encoder: _FeatureEncoder, hidden_size: int) -> None:
        super().__init__()
        self.encoder = encoder
        own = encoder.embed.out_features
        self.projector = nn.Sequential(nn.LayerNorm(own), *build_mlp(own, hidden_size, hidden_size))

    def forward(self, features: Tensor, pooled: Tensor, counts: Tensor, edges: Tensor | None = None) -> Tensor:
        states = self.encoder(features, edges)
        owners = torch.repeat_interleave(counts, output_size=len(pooled))
        sums = states.new_zeros(len(counts), states.shape[1]).index_add(0, owners, states[pooled])
        return self.projector(sums / counts[:, None])  # type: ignore[no-any-return]


class PoseTower(nn.Module):
    def __init__(self, pose_dim: int, hidden_size: int) -> None:
        super().__init__()
        self.projector = build_mlp(pose_dim, hidden_size, hidden_size)

    def forward(self, values: Tensor) -> Tensor:
        return self.projector(_to_module_dtype(values, self))  # type: ignore[no-any-return]


def add_towers(net: Any, tower_configs: Mapping[str, Any], source: ModelLoader, saved_towers: Collection[str]) -> None:
    """Those that are `kept` have their weights in the source's own files."""
    width, towers = net.get_input_embeddings().weight.shape[1], nn.ModuleDict()
    for name, shape in sorted(tower_configs.items()):
        match name:
            case "image":
                has_weights = name not in saved_towers and not source.meta_init and shape["pretrained"]
                with source.init_context():
                    towers[name] = ImageTower(shape, width, source.folder / VISION_SUBFOLDER if has_weights else None)
            case "series":
                features = 2 * shape["patch"] + NUM_PATCH_STATS * FEATURES_PER_SCALAR
                towers[name] = FeatureTower(_FeatureEncoder(features, shape["width"], 2, message_passing=False), width)
            case "graph":
                features = shape["features"] * FEATURES_PER_SCALAR
                towers[name] = FeatureTower(_FeatureEncoder(features, shape["width"], shape["layers"], True), width)
            case "pose":
                towers[name] = PoseTower(len(shape["mean"]), width)
            case "action":
                towers[name] = build_mlp(net.config.hidden_size, width, len(shape["mean"]))
        if name in saved_towers:
            source.load_submodule_weights(towers[name], f"{TOWERS_MODULE_NAME}.{name}")
    net.add_module(TOWERS_MODULE_NAME, towers)


def freeze_parts(net: PreTrainedModel, parts: Collection[str]) -> None:
    for name, weight in net.named_parameters():
        home, *below = name.split(".")
        if (below[1] if home == TOWERS_MODULE_NAME else "language_model") in parts:
            weight.requires_grad_(False)


def build_multimodal_inputs(net: PreTrainedModel, batch: Batch) -> dict[str, Any]:
    """The keywords for the transformers model, with the towers' tokens among the embeddings."""
    inputs = build_model_inputs(net, batch)
    embeddings = net.get_input_embeddings()(ids := inputs.pop("input_ids")).flatten(0, 1)
    for name, tower in net.get_submodule(TOWERS_MODULE_NAME).named_children():
        if given := {key.removeprefix(f"{name}_"): value for key, value in batch.items() if key.startswith(f"{name}_")}:
            positions = given.pop("positions")
            embeddings = embeddings.index_copy(0, positions, tower(**given)[: len(positions)].to(embeddings.dtype))
    return inputs | {"inputs_embeds": embeddings.unflatten(0, ids.shape)}
