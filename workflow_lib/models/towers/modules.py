"""Defines the towers. Each is an encoder for one modality, and a projector to the language model's hidden size."""

import inspect
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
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
    """Returns two linear layers with a GELU between them."""
    return nn.Sequential(nn.Linear(in_features, hidden_features), nn.GELU(), nn.Linear(hidden_features, out_features))


def _to_module_dtype(values: Tensor, module: nn.Module) -> Tensor:
    return values.to(next(module.parameters()).dtype)


class ImageTower(nn.Module):
    """Encodes images with a transformers vision model, which starts from random weights if `loader` is None.

    In `tower_config`, `config` is the vision model's config as a dict, and `size` is the side of an image in pixels,
    or None for the processor's own. `hidden_size` is the language model's.
    """

    def __init__(self, tower_config: Mapping[str, Any], hidden_size: int, loader: ModelLoader | None) -> None:
        super().__init__()
        config = AutoConfig.for_model(**tower_config["config"])
        model = loader.load_with_config(AutoModel, config) if loader else AutoModel.from_config(config)
        encoder: Any = model.vision_model if hasattr(config, "vision_config") else model
        self.encoder: Any = encoder.float()
        if "pixel_values" not in (accepted := inspect.signature(encoder.forward).parameters):
            raise ShardlineError(f"task.image.model: '{config.model_type}' takes no images. Choose a vision model.")
        config = getattr(config, "vision_config", config)
        resizes = tower_config["size"] and tower_config["size"] != getattr(config, "image_size", None)
        interpolates = resizes and "interpolate_pos_encoding" in accepted
        self._forward_kwargs = {"interpolate_pos_encoding": True} if interpolates else {}
        features = getattr(config, "hidden_size", None) or config.hidden_sizes[-1]
        self.projector = nn.Sequential(nn.LayerNorm(features), *build_mlp(features, hidden_size, hidden_size))

    def train(self, mode: bool = True) -> Self:
        """Keeps batch norm in eval mode: batch statistics would make results depend on which samples share a rank."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self

    def forward(self, pixels: Tensor, tokens: int) -> Tensor:
        """Returns `tokens` embeddings for each image, as (images * tokens, hidden size)."""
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
        """Adds an MLP's update to each row. With `edges`, the MLP also sees the row's neighbours in each direction."""
        normed = self.norm(states)
        inputs = [normed]
        for source, target in () if edges is None else (edges.T, edges.T.flip(0)):
            # Divided by the root of the degree: a sum would blow up at a hub, and a mean could not count.
            degree = target.new_zeros(len(normed)).index_add(0, target, torch.ones_like(target))
            weights = degree.clamp(min=1).to(normed.dtype).rsqrt()
            inputs.append(torch.zeros_like(normed).index_add(0, target, normed[source]) * weights[:, None])
        return states + self.update(torch.cat(inputs, dim=1))  # type: ignore[no-any-return]


class _FeatureEncoder(nn.Module):
    def __init__(self, features: int, width: int, layers: int, message_passing: bool) -> None:
        super().__init__()
        self.embed = nn.Linear(features, width)
        self.layers = nn.ModuleList(_ResidualBlock(width, message_passing) for _ in range(layers))

    def forward(self, features: Tensor, edges: Tensor | None) -> Tensor:
        """Returns a state for each row of `features`. `edges` has a graph's pairs of rows, and is None for a series."""
        states: Tensor = self.embed(_to_module_dtype(features, self))
        for layer in self.layers:
            states = layer(states, edges)
        return states


class FeatureTower(nn.Module):
    """Encodes rows of features, which are a series' patches or a graph's nodes, and pools them into tokens."""

    def __init__(self, encoder: _FeatureEncoder, hidden_size: int) -> None:
        super().__init__()
        self.encoder = encoder
        width = encoder.embed.out_features
        self.projector = nn.Sequential(nn.LayerNorm(width), *build_mlp(width, hidden_size, hidden_size))

    def forward(self, features: Tensor, pooled: Tensor, counts: Tensor, edges: Tensor | None = None) -> Tensor:
        """Returns an embedding for each token. Token i is the mean of the next `counts[i]` rows that `pooled` lists.

        `features` has the rows of all series or graphs of a micro-batch, end to end, and `pooled` has indices of those
        rows. `edges` has the graphs' pairs of row indices, as (edges, 2), and is None for a series.
        """
        states = self.encoder(features, edges)
        token_indices = torch.repeat_interleave(counts, output_size=len(pooled))
        sums = states.new_zeros(len(counts), states.shape[1]).index_add(0, token_indices, states[pooled])
        return self.projector(sums / counts[:, None])  # type: ignore[no-any-return]


class PoseTower(nn.Module):
    """Projects a robot's pose vector to one token embedding."""

    def __init__(self, pose_dim: int, hidden_size: int) -> None:
        super().__init__()
        self.projector = build_mlp(pose_dim, hidden_size, hidden_size)

    def forward(self, values: Tensor) -> Tensor:
        """Returns an embedding for each pose in `values`, as (poses, hidden size)."""
        return self.projector(_to_module_dtype(values, self))  # type: ignore[no-any-return]


def add_towers(
    model: Any, tower_configs: Mapping[str, Any], source: ModelLoader, saved_towers: Collection[str]
) -> None:
    """Builds a tower for each entry of `tower_configs`, and adds them to the model as one submodule.

    The keys are among `image`, `series`, `graph`, `pose` and `action`. The towers that are named in `saved_towers` load
    their weights from the model's files in `source`. The others start from random weights, except a pretrained image
    encoder, which loads the fetched vision model.

    The entry `action` is no encoder, but an MLP that maps the model's last hidden state to a robot's action.
    """
    width, towers = model.get_input_embeddings().weight.shape[1], nn.ModuleDict()
    for name, config in sorted(tower_configs.items()):
        match name:
            case "image":
                vision = replace(source, folder=source.folder / VISION_SUBFOLDER, tokenizer=None, random_init=False)
                has_weights = name not in saved_towers and config["pretrained"]
                towers[name] = ImageTower(config, width, vision if has_weights or source.config_only else None)
            case "series":
                features = 2 * config["patch"] + NUM_PATCH_STATS * FEATURES_PER_SCALAR
                towers[name] = FeatureTower(_FeatureEncoder(features, config["width"], 2, message_passing=False), width)
            case "graph":
                features = config["features"] * FEATURES_PER_SCALAR
                towers[name] = FeatureTower(_FeatureEncoder(features, config["width"], config["layers"], True), width)
            case "pose":
                towers[name] = PoseTower(len(config["mean"]), width)
            case "action":
                towers[name] = build_mlp(model.config.get_text_config().hidden_size, width, len(config["mean"]))
        if name in saved_towers:
            source.load_submodule_weights(towers[name], f"{TOWERS_MODULE_NAME}.{name}")
    model.add_module(TOWERS_MODULE_NAME, towers)


def freeze_parts(model: PreTrainedModel, parts: Collection[str]) -> None:
    """Freezes the named parts of the model: `language_model`, every tower's `encoder`, or every tower's `projector`.

    The pose tower counts as a projector. The `action` MLP is in none of the parts, and so is never frozen here.
    """
    for name, weight in model.named_parameters():
        top_level, *below = name.split(".")
        if (below[1] if top_level == TOWERS_MODULE_NAME else "language_model") in parts:
            weight.requires_grad_(False)


def build_multimodal_inputs(model: PreTrainedModel, batch: Batch) -> dict[str, Any]:
    """Returns the keyword arguments for the model, with the towers' outputs at their positions in `inputs_embeds`.

    A tower's arguments are the batch's entries that start with its name, such as `image_pixels`. `image_positions` and
    the like are the positions in the flattened input that the tower's outputs fill.
    """
    inputs = build_model_inputs(model, batch)
    ids = inputs.pop("input_ids")
    embeddings = model.get_input_embeddings()(ids).flatten(0, 1)
    for name, tower in model.get_submodule(TOWERS_MODULE_NAME).named_children():
        if kwargs := {key.removeprefix(f"{name}_"): batch[key] for key in batch if key.startswith(f"{name}_")}:
            positions = kwargs.pop("positions")
            embeddings = embeddings.index_copy(0, positions, tower(**kwargs)[: len(positions)].to(embeddings.dtype))
    return inputs | {"inputs_embeds": embeddings.unflatten(0, ids.shape)}
