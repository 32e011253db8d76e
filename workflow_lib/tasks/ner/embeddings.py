"""Changes a tagger's input embeddings: adds each word's letter case, and perturbs them for adversarial training."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from workflow_lib.tasks.ner.encode import LetterCase

LETTER_CASE_MODULE_NAME = "letter_case_embeddings"
"""The name of those embeddings inside the transformers model, and so in checkpoints and in the export."""


def build_letter_case_embeddings(net: Any) -> nn.Embedding:
    """Returns embeddings that are all zero, so that training starts from the pretrained model's outputs."""
    zeros = torch.zeros(len(LetterCase), net.get_input_embeddings().embedding_dim)
    embeddings: nn.Embedding = nn.Embedding.from_pretrained(zeros, freeze=False)
    return embeddings


def embed_tokens(net: Any, input_ids: Tensor, letter_case_ids: Tensor | None) -> Tensor:
    """Returns the model's `inputs_embeds`, with the embedding of each token's letter case if those are given."""
    embeds: Tensor = net.get_input_embeddings()(input_ids)
    if letter_case_ids is None:
        return embeds
    return embeds + net.get_submodule(LETTER_CASE_MODULE_NAME)(letter_case_ids)  # type: ignore[no-any-return]


class AdversarialPerturbation:
    """Carries what a micro-batch's clean pass found to its perturbed pass, as in FGM (Miyato et al., 2017).

    An engine runs the two passes as it runs any two micro-batches, so the clean backward pass is over before the
    perturbed forward pass begins.
    """

    def __init__(self, epsilon: float) -> None:
        self._epsilon = epsilon
        self._offsets: Tensor | None = None
        self.clean_scores: Tensor | None = None
        """The head's scores in the clean pass, or None until that has run."""

    def apply(self, embeds: Tensor) -> Tensor:
        """Returns the embeddings: unchanged in the clean pass, and then each moved by `epsilon` along its gradient."""
        if self._offsets is not None:
            return embeds + self._offsets
        embeds.requires_grad_().register_hook(self._keep_direction)  # the embeddings may be frozen
        return embeds

    def _keep_direction(self, grad: Tensor) -> None:
        # A gradient that overflowed in fp16 must give no NaN loss, since that would end the training.
        direction = functional.normalize(grad.float(), dim=-1, eps=1e-20).nan_to_num()
        self._offsets = (self._epsilon * direction).to(grad.dtype)
