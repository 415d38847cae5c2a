"""The demo's tokenizer, and the corpus as rows of token ids."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import Qwen3_5Tokenizer
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

from .corpus import Exchange

VOCABULARY = 2048
ROW_TOKENS = 192
END_OF_TEXT, END_OF_TURN = "<|endoftext|>", "<|im_end|>"
THINK_ONE_IN = 16
THOUGHTS = {
    "story": "The user wants more of the story.",
    "dialogue": "The user wants more of the conversation.",
    "code": "The user wants Python code.",
    "explain": "The user wants an explanation.",
}


def train_tokenizer(exchanges: list[Exchange], folder: Path) -> None:
    """Byte-level BPE with Qwen3.5's normalizer and split pattern."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY - 5, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator((f"user\n{e.question}\nassistant\n{e.answer}" for e in exchanges), trainer)
    tokenizer.add_special_tokens([END_OF_TEXT, "<|im_start|>", END_OF_TURN])
    tokenizer.add_tokens(["<think>", "</think>"])
    wrapped = Qwen3_5Tokenizer(tokenizer_object=tokenizer, eos_token=END_OF_TURN, pad_token=END_OF_TEXT, unk_token=None)
    wrapped.chat_template = (Path(__file__).parent / "chat_template.jinja").read_text()
    wrapped.save_pretrained(folder)


def prompt_text(tokenizer: Any, exchange: Exchange, thinking: bool = False) -> str:
    messages = [{"role": "user", "content": exchange.question}]
    return str(
        tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, enable_thinking=thinking)
    )


def token_rows(tokenizer: Any, exchanges: list[Exchange]) -> torch.Tensor:
    """[rows, ROW_TOKENS + 1]. Each row starts with an exchange; its last one is cut off."""
    texts = []
    for number, exchange in enumerate(exchanges):
        thinking = number % THINK_ONE_IN == 0
        thought = f"{THOUGHTS[exchange.category]}\n</think>\n\n" if thinking else ""
        texts.append(f"{prompt_text(tokenizer, exchange, thinking)}{thought}{exchange.answer}{END_OF_TURN}\n")
    rows: list[list[int]] = []
    row: list[int] = []
    for ids in tokenizer(texts)["input_ids"]:
        row += ids
        if len(row) > ROW_TOKENS:
            rows.append(row[: ROW_TOKENS + 1])
            row = []
    return torch.tensor(rows)
