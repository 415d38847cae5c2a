"""Whether two models speak of the same tokens."""

from mtp_kernels.errors import MtpError
from mtp_runtime.checkpoint import Checkpoint


def same_tokens(one: Checkpoint, other: Checkpoint) -> bool:
    ours, theirs, probe = one.tokenizer, other.tokenizer, range(0, one.config.vocabulary, 97)
    alike = one.config.vocabulary == other.config.vocabulary
    return alike and not (ours and theirs and ours.decode(probe) != theirs.decode(probe))


def check_draft_model(checkpoint: Checkpoint, small: Checkpoint) -> None:
    if not same_tokens(checkpoint, small):
        raise MtpError(f"{small.path} has other tokens than {checkpoint.path}; draft with a model of the same family")
