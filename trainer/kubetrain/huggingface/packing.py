"""Lays documents out as a model's input, so that none sees another.

They go end to end in one row where attention is all that mixes tokens, and it can be told where each begins. Otherwise
each has a row, padded at its end, where no token of a causal model looks. Those are not packed, as a pack of one long
document and many short ones would take many times the memory of the others.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from kubetrain.huggingface.encoding import Document

BY_DOCUMENT = "by_document"


class Boundaries:
    """The lengths of a row's documents, on their way through a model to its attention."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.lengths, self.uses = list(lengths), 0


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
    """One document after another, which spares the square of the row's length that a mask would cost."""
    if (boundaries := options.pop("boundaries", None)) is None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)  # type: ignore[no-any-return]
    boundaries.uses += 1
    documents = zip(*(each.split(boundaries.lengths, dim=2) for each in (query, key, value)), strict=True)
    return torch.cat([sdpa_attention_forward(module, *each, None, **options)[0] for each in documents], dim=1), None


AttentionInterface.register(BY_DOCUMENT, torch.compiler.disable(_attend))
AttentionMaskInterface.register(BY_DOCUMENT, sdpa_mask)


def attend_by_document(model: Any, length: int) -> bool:
    """Have it do so if it can, for documents of up to that length. Returns whether it takes them end to end."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    only_attends = model.is_backend_compatible() and kinds <= {"full_attention", "sliding_attention"}
    has_no_window = (getattr(config, "sliding_window", None) or length) >= length
    if only_attends and has_no_window and config._attn_implementation == "sdpa":
        model.set_attn_implementation(BY_DOCUMENT)
    return bool(only_attends and (config._attn_implementation == BY_DOCUMENT or "flash" in config._attn_implementation))


def for_flash_attention(lengths: Sequence[int], device: torch.device) -> dict[str, Any]:
    """Not every model hands it the positions, from which it could work these out."""
    starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    return {
        "cu_seq_lens_q": starts,
        "cu_seq_lens_k": starts,
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
    }


def laid_out(documents: Sequence[Document], *, end_to_end: bool) -> dict[str, Any]:
    """`places` are those of the flattened input whose next token is to be learned, and `targets` are those tokens."""
    lengths = [len(each.tokens) for each in documents]
    widths = lengths if end_to_end else [max(lengths)] * len(lengths)
    tokens, positions, places, targets, ends = (list[int]() for _ in range(5))
    for (own, is_learned), width in zip(documents, widths, strict=True):
        learned = [at for at in range(1, len(own)) if is_learned[at]]
        places += [len(tokens) + at - 1 for at in learned]
        targets += [own[at] for at in learned]
        ends.append(len(tokens) + len(own) - 1)
        tokens += own + own[-1:] * (width - len(own))
        positions += range(width)
    rows = 1 if end_to_end else len(documents)
    return {
        "input_ids": torch.tensor(tokens).view(rows, -1),
        "position_ids": torch.tensor(positions).view(rows, -1),
        "places": torch.tensor(places, dtype=torch.long),
        "targets": torch.tensor(targets, dtype=torch.long),
        "ends": torch.tensor(ends),
        "lengths": lengths,
    }
