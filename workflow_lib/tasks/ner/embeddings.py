"""Changes a tagger's input embeddings: adds each word's letter case, and perturbs them for adversarial training."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from workflow_lib.core.errors import ShardlineError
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

    A step has the two passes as consecutive micro-batches, so that any engine or loop runs them as it runs all others.
    """

    def __init__(self, epsilon: float) -> None:
        self._epsilon = epsilon
        self._offsets: Tensor | None = None
        self._clean_scores: Tensor | None = None

    def apply(self, embeds: Tensor) -> Tensor:
        """Returns the embeddings: unchanged in the clean pass, and then each moved by `epsilon` along its gradient."""
        if self._clean_scores is None:
            embeds.requires_grad_().register_hook(self._keep_direction)  # the embeddings may be frozen
            return embeds
        if self._offsets is None:
            raise ShardlineError(
                "task.adversarial_epsilon needs each micro-batch's gradient before the next micro-batch runs. "
                "Call `backward` on each loss in turn, or remove the setting."
            )
        offsets, self._offsets = self._offsets, None
        return embeds + offsets

    def finish_clean_pass(self, scores: Tensor) -> None:
        """Keeps the head's scores, and makes the next pass the perturbed one."""
        self._clean_scores = scores

    def pop_clean_scores(self) -> Tensor | None:
        """Returns the clean pass's scores, or None during that pass. The next pass is then a clean one."""
        scores, self._clean_scores = self._clean_scores, None
        return scores

    def _keep_direction(self, grad: Tensor) -> None:
        # A gradient that overflowed in fp16 must give no NaN loss, since that would end the training.
        direction = functional.normalize(grad.float(), dim=-1, eps=1e-20).nan_to_num()
        self._offsets = (self._epsilon * direction).to(grad.dtype)
