"""Whether two models speak of the same tokens."""

from mtp_kernels.errors import MtpError
from mtp_runtime.checkpoint import Checkpoint


def _spelt_alike(one: Checkpoint, other: Checkpoint) -> bool:
    """Whether the tokens that both have mean the same. Without tokenizers, only the sizes can tell."""
    ours, theirs = one.tokenizer, other.tokenizer
    if not (ours and theirs):
        return one.config.vocabulary == other.config.vocabulary
    sizes = (one.config.vocabulary, other.config.vocabulary, *(t.backend.get_vocab_size(False) for t in (ours, theirs)))
    probe = range(0, min(sizes), 97)
    return ours.decode(probe) == theirs.decode(probe)


def same_tokens(one: Checkpoint, other: Checkpoint) -> bool:
    return one.config.vocabulary == other.config.vocabulary and _spelt_alike(one, other)


def check_draft_model(checkpoint: Checkpoint, small: Checkpoint) -> None:
    """Refuses one with other tokens. Models of one family may pad their vocabularies to different sizes."""
    if not _spelt_alike(checkpoint, small):
        raise MtpError(f"{small.path} has other tokens than {checkpoint.path}; draft with a model of the same family")
