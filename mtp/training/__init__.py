"""Training an MTP head. `run.train_head` is the way in; most other modules need torch."""
