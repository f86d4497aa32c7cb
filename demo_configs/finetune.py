"""The data of finetune.yaml: English paragraphs that ship with Python."""

from pydoc_data.topics import topics

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer


def paragraphs(tokenizer: str, longest: int = 128, held_out: bool = False) -> list[torch.Tensor]:
    """Each paragraph's tokens. One paragraph in twenty is held out."""
    texts = {" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")}
    prose = sorted(text for text in texts if text.count(" ") >= 10)
    chosen = [text for index, text in enumerate(prose) if (index % 20 == 0) == held_out]
    encoded = AutoTokenizer.from_pretrained(tokenizer)(chosen, truncation=True, max_length=longest)
    return [torch.tensor(tokens) for tokens in encoded["input_ids"]]


def collate(samples: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    """Pad on the right. A causal model never looks ahead, so it needs no attention mask."""
    return {
        "input_ids": pad_sequence(samples, batch_first=True),
        "labels": pad_sequence(samples, batch_first=True, padding_value=-100),
    }
