"""The data of finetune.yaml: English paragraphs that ship with Python."""

from pydoc_data.topics import topics

from transformers import AutoTokenizer


def paragraphs(tokenizer: str, longest: int = 128, held_out: bool = False) -> list[dict[str, list[int]]]:
    """Each paragraph's tokens. One paragraph in twenty is held out."""
    texts = {" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")}
    prose = sorted(text for text in texts if text.count(" ") >= 10)
    chosen = [text for index, text in enumerate(prose) if (index % 20 == 0) == held_out]
    encoded = AutoTokenizer.from_pretrained(tokenizer)(chosen, truncation=True, max_length=longest)
    # Padding goes on the right, where a causal model never looks, so there is no attention mask.
    return [{"input_ids": tokens, "labels": tokens} for tokens in encoded["input_ids"]]
